# Nemotron 3 Super: what its recipes share.

all:
  global_batch_size: 512
  optim: {lr: 4.5e-4, min_lr: 4.5e-6}
  megatron:
    attention_backend: fused
    calculate_per_token_loss: true
    moe_router_fusion: false

graphed_step:
  from: [ncclep, moe_step_graph, cluster_margin]
  megatron:
    moe_router_padding_for_quantization: true

# NVFP4 is for the experts and Mamba's input. What is sensitive to it stays wider; the first match counts.
mixed_nvfp4:
  megatron:
    first_last_layers_bf16: true
    num_layers_at_start_in_bf16: 0
    num_layers_at_end_in_bf16: 14
    quant_recipe:
      matchers:
        mtp: {enabled: true, type: glob, pattern: "mtp.*", config: bf16}
        attention_input: {enabled: true, type: glob, pattern: "*.linear_qkv", config: bf16}
        attention_output: {enabled: true, type: glob, pattern: "*.linear_proj", config: bf16}
        latent_projections: {enabled: true, type: glob, pattern: "*_latent_proj", config: bf16}
        mamba_output: {enabled: true, type: glob, pattern: "*.mixer.out_proj", config: mxfp8}
      configs:
        bf16:
          transformer_engine_config_type: TEQuantizationParams
          training_recipe: {}
        mxfp8:
          transformer_engine_config_type: TEQuantizationParams
          training_recipe: {fp8_quantization_recipe: mxfp8}

b300_host:
  from: b300
  env: {NVTE_TENSOR_HANDLE_POOL_SIZE_MB: 128, TORCHINDUCTOR_COMPILE_THREADS: 1}
