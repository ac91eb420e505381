# Llama-3.1 405B on B300.

bf16@256:
  from: [fsdp, b300, blackwell_overlap]
  global_batch_size: 1536
  parallel: {tp: 2}
  megatron: {gradient_accumulation_fusion: true}

bf16@128:
  from: bf16@256
  global_batch_size: 768

# NVIDIA runs its GB300 recipe here unchanged.
fp8_cs@256:
  from: gb300:fp8_cs@256

fp8_cs@128:
  from: [b200:fp8_cs@128, b300]
  parallel: {pp: 8}

# NVIDIA runs its GB300 recipe here unchanged.
fp8_mx@256:
  from: gb300:fp8_mx@256

fp8_mx@128:
  from: fp8_cs@128
  parallel: {tp: 2, cp: 2}

# NVIDIA runs its GB300 recipe here unchanged.
nvfp4@256:
  from: gb300:nvfp4@256

nvfp4@128:
  from: [gb300:nvfp4@128, b300]
