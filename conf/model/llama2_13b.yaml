# meta-llama/Llama-2-13b-hf
defaults: [llama2_7b, _self_]

num_layers: 40
hidden_size: 5120
ffn_hidden_size: 13824
num_attention_heads: 40
num_query_groups: 40
