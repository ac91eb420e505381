# Qwen3-30B-A3B on B200.

bf16@64:
  from: [ncclep, layer_graphs]
  micro_batch_size: 4
  global_batch_size: 4096
  env: {NCCL_EP_HT_EM_PULL_PUSH: null}

bf16@8:
  from: [gb200:bf16@8, ncclep]

fp8_cs@64:
  from: gb200:fp8_cs@32
  global_batch_size: 4096

fp8_cs@8:
  from: gb200:fp8_cs@32
  global_batch_size: 512

fp8_mx@8:
  from: [ncclep, layer_graphs, ep_overlap, cudnn_norms]
  micro_batch_size: 4
  global_batch_size: 512

nvfp4@8:
  from: [hybridep, layer_graphs]
  micro_batch_size: 4
  global_batch_size: 512
