# Llama-3 8B on GB200 NVL72.

bf16@32:
  from: step_graph
  micro_batch_size: 2
  global_batch_size: 512

bf16@8:
  from: bf16@32
  global_batch_size: 128

fp8_cs@32:
  from: bf16@32

fp8_cs@8:
  from: bf16@8

fp8_mx@8:
  from: bf16@8

nvfp4@8:
  from: fp8_attention
  micro_batch_size: 4
  global_batch_size: 128
  env: {NVTE_DPA_FP8_RECIPE: Float8CurrentScaling}
