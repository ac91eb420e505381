# Llama-3 70B on GB200 NVL72.

bf16@64:
  from: [fsdp, cudnn_norms]
  megatron:
    cpu_offloading: true
    cpu_offloading_num_layers: 20

bf16@32:
  from: bf16@64
  global_batch_size: 128

fp8_cs@64:
  from: bf16@64
  micro_batch_size: 2
  megatron: {cpu_offloading_num_layers: 40}

fp8_cs@32:
  from: fp8_cs@64
  global_batch_size: 128

fp8_mx@64:
  from: fp8_overlap
  parallel: {tp: 2, pp: 4, vpp: 5}

nvfp4@64:
  from: layer_graphs
  parallel: {tp: 2, pp: 4, vpp: 5}
  graphs: {modules: []}
