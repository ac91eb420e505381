# Llama-3 8B on Vera Rubin NVL72.

bf16@8:
  from: gb200:bf16@8
  micro_batch_size: 4

fp8_cs@8:
  from: step_graph
  micro_batch_size: 4
  global_batch_size: 128

fp8_mx@8:
  from: [fp8_cs@8, fp8_attention]
  megatron:
    fused_single_qkv_rope: true
    use_te_activation_func: true

nvfp4@8:
  from: [fp8_mx@8, mxfp8_attention]
