# Qwen/Qwen3-30B-A3B
defaults: [qwen3_32b, _self_]

num_layers: 48
hidden_size: 2048
ffn_hidden_size: 6144
num_attention_heads: 32
num_query_groups: 4
num_moe_experts: 128
moe_ffn_hidden_size: 768
moe_router_topk: 8
moe_router_score_function: softmax
moe_router_pre_softmax: false
moe_router_load_balancing_type: aux_loss
moe_aux_loss_coeff: 0.001
