# Llama-3 70B on Vera Rubin NVL72.

bf16@64:
  from: gb300:bf16@64

fp8_mx@64:
  from: [gb300:fp8_mx@64, fp8_attention]
  megatron:
    pipeline_model_parallel_layout: "Et*4|t*5|t*5|t*4|(t*4|)*15,ttL"
    fused_single_qkv_rope: true
    use_te_activation_func: true

nvfp4@64:
  from: [fp8_mx@64, mxfp8_attention]
  precision: {quantized_weights: false}
