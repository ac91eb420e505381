# Llama-3 70B on GB300 NVL72.

bf16@64:
  from: [fsdp, cudnn_norms]
  micro_batch_size: 2
  megatron:
    cpu_offloading: true
    cpu_offloading_num_layers: 30
    nccl_ub: true

bf16@32:
  from: bf16@64
  global_batch_size: 128

fp8_cs@64:
  from: gb200:fp8_cs@64
  megatron: {cpu_offloading_num_layers: 20}

fp8_cs@32:
  from: gb200:fp8_cs@64
  global_batch_size: 128
  megatron: {cpu_offloading_num_layers: 20}

fp8_mx@64:
  parallel: {pp: 4, vpp: 5}

nvfp4@64:
  from: fp8_mx@64
