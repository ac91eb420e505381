# meta-llama/Meta-Llama-3.1-405B
defaults: [llama31_8b, _self_]

num_layers: 126
hidden_size: 16384
ffn_hidden_size: 53248
num_attention_heads: 128
