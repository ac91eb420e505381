# Qwen3-235B-A22B on GB300 NVL72.

bf16@256:
  from: [gb200:bf16@256, ncclep]
  micro_batch_size: 2
  parallel: {pp: 4, ep: 32}

bf16@64:
  from: gb200:bf16@64
  micro_batch_size: 2
  parallel: {pp: 2, ep: 32}

fp8_cs@256:
  from: bf16@64
  global_batch_size: 8192
  parallel: {pp: 4}

fp8_cs@64:
  from: bf16@64

fp8_mx@256:
  from: [ncclep, graphed_step, urgent_ep_overlap, fp8_attention]
  micro_batch_size: 2
  global_batch_size: 8192
  parallel: {pp: 4, vpp: 12, ep: 32}

fp8_mx@64:
  from: gb200:fp8_mx@64
  micro_batch_size: 2
  parallel: {pp: 2, vpp: 12, ep: 32}

# The small batch that these GPUs would get as a part of a much larger job.
fp8_mx@256/large_scale:
  from: fp8_mx@256
  global_batch_size: 512

nvfp4@256:
  from: [ncclep, graphed_step]
  micro_batch_size: 2
  global_batch_size: 8192
  parallel: {pp: 4, vpp: 12, ep: 32}

nvfp4@64:
  from: bf16@64

# The whole step in one graph, on the smaller count.
nvfp4@64/full_iteration:
  from: [bf16@64, graphed_step]
  parallel: {vpp: 12}
  megatron: {moe_hybridep_num_sms_preprocessing: 32}
