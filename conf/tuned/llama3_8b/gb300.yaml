# Llama-3 8B on GB300 NVL72.

bf16@32:
  from: gb200:bf16@32
  micro_batch_size: 4

bf16@8:
  from: bf16@32
  global_batch_size: 128

fp8_cs@32:
  from: bf16@32

fp8_cs@8:
  from: bf16@32
  global_batch_size: 128

fp8_mx@32:
  from: bf16@32

fp8_mx@8:
  from: bf16@32
  global_batch_size: 128

nvfp4@32:
  from: bf16@32

nvfp4@8:
  from: bf16@32
  global_batch_size: 128
