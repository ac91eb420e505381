# Llama-3 70B on B200.

bf16@64:
  from: [step_graph, blackwell_overlap]
  parallel: {tp: 2, pp: 4, vpp: 5, cp: 2}

fp8_cs@64:
  from: fsdp
  megatron:
    cpu_offloading: true
    cpu_offloading_num_layers: 5

fp8_mx@64:
  from: gb200:fp8_mx@64

nvfp4@64:
  parallel: {tp: 2, pp: 4, vpp: 5}
