# Qwen/Qwen3-235B-A22B
defaults: [qwen3_30b_a3b, _self_]

num_layers: 94
hidden_size: 4096
ffn_hidden_size: 12288
num_attention_heads: 64
moe_ffn_hidden_size: 1536
