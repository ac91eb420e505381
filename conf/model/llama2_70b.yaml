# meta-llama/Llama-2-70b-hf
defaults: [llama2_7b, _self_]

num_layers: 80
hidden_size: 8192
ffn_hidden_size: 28672
num_attention_heads: 64
num_query_groups: 8
