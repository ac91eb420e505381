# meta-llama/Meta-Llama-3-70B
defaults: [llama3_8b, _self_]

num_layers: 80
hidden_size: 8192
ffn_hidden_size: 28672
num_attention_heads: 64
