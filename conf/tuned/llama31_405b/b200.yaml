# Llama-3.1 405B on B200.

# NVIDIA runs its GB200 recipe here unchanged.
bf16@256:
  from: gb200:bf16@256

bf16@128:
  from: gb200:bf16@128

# NVIDIA runs its GB200 recipe here unchanged.
fp8_cs@256:
  from: gb200:fp8_cs@256

fp8_cs@128:
  from: blackwell_fp8_overlap
  global_batch_size: 768
  parallel: {tp: 4, pp: 16, vpp: 4}

# NVIDIA runs its GB200 recipe here unchanged.
fp8_mx@256:
  from: gb200:fp8_mx@256

fp8_mx@128:
  from: gb200:fp8_mx@128

nvfp4@256:
  from: gb300:nvfp4@256
  parallel: {pp: 16, vpp: 8}

nvfp4@128:
  from: nvfp4@256
  global_batch_size: 768
