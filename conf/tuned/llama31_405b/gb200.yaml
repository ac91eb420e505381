# Llama-3.1 405B on GB200 NVL72.

bf16@256:
  from: blackwell_overlap
  global_batch_size: 1536
  parallel: {tp: 4, pp: 16, vpp: 8}

bf16@128:
  from: bf16@256
  global_batch_size: 768

fp8_cs@256:
  from: [cudnn_norms, blackwell_fp8_overlap]
  global_batch_size: 1536
  parallel: {tp: 4, pp: 16, vpp: 4}

fp8_cs@128:
  from: fp8_cs@256
  global_batch_size: 768

fp8_mx@256:
  from: blackwell_fp8_overlap
  global_batch_size: 1536
  parallel: {tp: 4, pp: 16, vpp: 8}

fp8_mx@128:
  from: fp8_mx@256
  global_batch_size: 768

nvfp4@256:
  global_batch_size: 1536
  parallel: {tp: 4, pp: 16, vpp: 8}
  megatron: {overlap_param_gather: false}

nvfp4@128:
  from: nvfp4@256
  global_batch_size: 768
