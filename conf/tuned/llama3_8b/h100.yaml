# Llama-3 8B on H100.

bf16@64:
  global_batch_size: 1024
  parallel: {cp: 2}

bf16@8:
  from: bf16@64
  global_batch_size: 128

# Five layers are recomputed.
fp8_cs@64:
  from: cudnn_norms
  global_batch_size: 1024
  megatron:
    recompute_granularity: full
    recompute_method: block
    recompute_num_layers: 5
  env: {CUDA_DEVICE_MAX_CONNECTIONS: 32, NCCL_CTA_POLICY: 1}

fp8_cs@8:
  from: fp8_cs@64
  global_batch_size: 128
