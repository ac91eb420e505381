# Llama-3.1 405B on GB300 NVL72.

bf16@256:
  from: [fsdp, blackwell_overlap]
  global_batch_size: 1536
  parallel: {tp: 2}
  megatron: {fsdp_double_buffer: true}

bf16@128:
  from: bf16@256
  global_batch_size: 768

fp8_cs@256:
  from: gb200:fp8_cs@256
  parallel: {pp: 8}

fp8_cs@128:
  from: fp8_cs@256
  global_batch_size: 768

fp8_mx@256:
  from: gb200:fp8_mx@256
  parallel: {tp: 2, pp: 8, vpp: 4, cp: 2}

fp8_mx@128:
  from: fp8_mx@256
  global_batch_size: 768

nvfp4@256:
  global_batch_size: 1536
  parallel: {tp: 4, pp: 8, vpp: 4}

nvfp4@128:
  from: nvfp4@256
  global_batch_size: 768
