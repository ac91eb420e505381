# Qwen3-235B-A22B on B300.

bf16@256:
  from: [ncclep, b300]
  micro_batch_size: 2
  global_batch_size: 8192
  parallel: {pp: 8, ep: 8}

bf16@64:
  from: bf16@256
  global_batch_size: 2048

fp8_cs@256:
  from: [hybridep, b300]
  micro_batch_size: 2
  global_batch_size: 8192
  parallel: {pp: 8, ep: 8}

fp8_cs@64:
  from: fp8_cs@256
  global_batch_size: 2048

fp8_mx@256:
  from: [bf16@256, graphed_step, urgent_ep_overlap, fp8_attention]
  parallel: {vpp: 3}

fp8_mx@64:
  from: bf16@64

# The small batch that these GPUs would get as a part of a much larger job.
fp8_mx@256/large_scale:
  from: fp8_mx@256
  global_batch_size: 512

nvfp4@256:
  from: [bf16@256, graphed_step, early_free]
  parallel: {vpp: 3}

nvfp4@64:
  from: bf16@64
