# Llama-3 8B on B200.

bf16@64:
  from: gb200:bf16@32
  global_batch_size: 1024

bf16@8:
  from: gb200:bf16@8

fp8_cs@64:
  from: bf16@64

fp8_cs@8:
  from: bf16@64
  global_batch_size: 128

fp8_mx@8:
  from: bf16@64
  global_batch_size: 128

nvfp4@8:
  micro_batch_size: 4
  global_batch_size: 128
