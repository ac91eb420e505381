# Qwen3-235B-A22B on B200.

bf16@256:
  from: [ncclep, narrow_norm_margin]
  global_batch_size: 8192
  parallel: {pp: 8, vpp: 4, ep: 8}
  megatron:
    moe_flex_dispatcher_num_sms: 16
    overlap_param_gather: false

bf16@64:
  from: [ncclep, narrow_norm_margin]
  global_batch_size: 2048
  parallel: {pp: 8, vpp: 4, ep: 8}
  megatron: {moe_flex_dispatcher_num_sms: 16}

fp8_cs@256:
  from: [alltoall, narrow_norm_margin]
  global_batch_size: 8192
  parallel: {pp: 8, ep: 8}

fp8_cs@64:
  from: fp8_cs@256
  global_batch_size: 2048

fp8_mx@256:
  from: gb300:fp8_mx@256
  micro_batch_size: 1
  parallel: {pp: 8, vpp: 3, ep: 8}

fp8_mx@64:
  from: bf16@64
  parallel: {vpp: null}

# The small batch that these GPUs would get as a part of a much larger job.
fp8_mx@256/large_scale:
  from: fp8_mx@256
  global_batch_size: 512

nvfp4@256:
  from: [fp8_cs@256, ncclep, graphed_step, early_free]
  parallel: {vpp: 2}

nvfp4@64:
  from: fp8_mx@64
