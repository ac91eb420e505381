# Nemotron 3 Super on B300.

bf16@64:
  from: [ncclep, layer_graphs, b300_host]
  parallel: {ep: 8}
  megatron:
    recompute_granularity: selective
    recompute_modules: [moe_act, layernorm]

fp8_mx@64:
  from: [gb300:fp8_mx@64, b300_host]

nvfp4@64:
  from: [gb300:nvfp4@64, b300_host]
  parallel: {ep: 8}
