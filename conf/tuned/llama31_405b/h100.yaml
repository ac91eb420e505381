# Llama-3.1 405B on H100.

bf16@1024:
  from: h100_overlap
  global_batch_size: 1536
  parallel: {tp: 8, pp: 8, vpp: 8, cp: 2}

bf16@512:
  from: bf16@1024
  global_batch_size: 768

fp8_cs@1024:
  from: h100_fp8_overlap
  global_batch_size: 1536
  parallel: {tp: 8, pp: 8, vpp: 8, cp: 2}

fp8_cs@512:
  from: fp8_cs@1024
  global_batch_size: 768
