# Qwen3-30B-A3B on GB300 NVL72.

bf16@32:
  from: [ncclep, router_graphs]
  micro_batch_size: 8
  global_batch_size: 2048

bf16@8:
  from: bf16@32
  global_batch_size: 512

fp8_cs@32:
  from: [gb200:fp8_cs@32, router_graphs]
  micro_batch_size: 8

fp8_cs@8:
  from: [hybridep, router_graphs]
  micro_batch_size: 8
  global_batch_size: 512

fp8_mx@8:
  from: graphed_step
  micro_batch_size: 8
  global_batch_size: 512

nvfp4@8:
  from: fp8_cs@8
