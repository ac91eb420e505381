# Qwen3-30B-A3B on GB200 NVL72.

bf16@32:
  from: [hybridep, layer_graphs]
  micro_batch_size: 4
  global_batch_size: 2048

bf16@8:
  from: bf16@32
  global_batch_size: 512

fp8_cs@32:
  from: bf16@32

fp8_cs@8:
  from: bf16@8

fp8_mx@8:
  from: [bf16@8, graphed_step]

nvfp4@8:
  from: bf16@8
  megatron: {use_precision_aware_optimizer: true}
