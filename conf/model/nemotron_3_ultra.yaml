# nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16
defaults: [nemotron_3_super, _self_]

hidden_size: 8192
ffn_hidden_size: 5120
num_attention_heads: 64
init_method_std: 0.0099
moe_ffn_hidden_size: 5120
moe_shared_expert_intermediate_size: 10240
moe_latent_size: 2048
hybrid_layer_pattern: MEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
mamba_num_heads: 256
