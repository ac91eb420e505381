# Qwen3-235B-A22B on GB200 NVL72.

bf16@256:
  from: [hybridep, layer_graphs]
  global_batch_size: 8192
  parallel: {pp: 8, ep: 8}
  env: {TORCH_CPP_LOG_LEVEL: ERROR}

bf16@64:
  from: [hybridep, layer_graphs]
  global_batch_size: 2048
  parallel: {pp: 8, ep: 8}

fp8_cs@256:
  from: bf16@64
  global_batch_size: 8192
  parallel: {ep: 32}

fp8_cs@64:
  from: bf16@64

fp8_mx@256:
  from: [fp8_cs@256, graphed_step, urgent_ep_overlap, fp8_attention]
  parallel: {vpp: 3}
  megatron: {moe_hybridep_num_sms_preprocessing: 32}

fp8_mx@64:
  from: [bf16@64, graphed_step, urgent_ep_overlap, fp8_attention]
  parallel: {vpp: 3}
  megatron: {moe_hybridep_num_sms_preprocessing: 32}

# The small batch that these GPUs would get as a part of a much larger job.
fp8_mx@256/large_scale:
  from: fp8_mx@64
  global_batch_size: 512
  parallel: {ep: 32}

nvfp4@256:
  from: [fp8_cs@256, graphed_step]
  parallel: {vpp: 3}
  megatron: {moe_hybridep_num_sms_preprocessing: 32}

nvfp4@64:
  from: bf16@64

# The whole step in one graph, on the smaller count.
nvfp4@64/full_iteration:
  from: [bf16@64, graphed_step]
  parallel: {vpp: 3}
  megatron: {moe_hybridep_num_sms_preprocessing: 32}
