# nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
# Its one MTP block is trained at two depths, as in NVIDIA's Megatron-Bridge recipe.
defaults: [nemotron_3_nano, _self_]

hidden_size: 4096
ffn_hidden_size: 2688
init_method_std: 0.014
num_moe_experts: 512
moe_ffn_hidden_size: 2688
moe_shared_expert_intermediate_size: 5376
moe_latent_size: 1024
moe_router_topk: 22
moe_router_topk_scaling_factor: 5.0
mtp_num_layers: 2
mtp_loss_scaling_factor: 0.3
mtp_use_repeated_layer: true
mtp_hybrid_override_pattern: '*E'
hybrid_layer_pattern: MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME
mamba_num_heads: 128
