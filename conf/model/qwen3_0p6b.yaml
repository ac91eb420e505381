# Qwen/Qwen3-0.6B
defaults: [qwen3_32b, _self_]

num_layers: 28
hidden_size: 1024
ffn_hidden_size: 3072
num_attention_heads: 16
share_embeddings_and_output_weights: true
