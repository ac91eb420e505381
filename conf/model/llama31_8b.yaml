# meta-llama/Llama-3.1-8B
defaults: [llama3_8b, _self_]

max_position_embeddings: 131072
rope_scaling: true
