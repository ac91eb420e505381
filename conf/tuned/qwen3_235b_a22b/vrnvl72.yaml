# Qwen3-235B-A22B on Vera Rubin NVL72.

bf16@256:
  from: [gb300:bf16@64, ncclep, graph_allocator]
  global_batch_size: 8192
  parallel: {pp: 4}

fp8_mx@256:
  from: gb300:fp8_mx@256

nvfp4@256:
  from: gb300:nvfp4@256
