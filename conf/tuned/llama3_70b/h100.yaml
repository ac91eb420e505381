# Llama-3 70B on H100.

bf16@64:
  from: h100_overlap
  parallel: {tp: 4, pp: 4, vpp: 5, cp: 2}

fp8_cs@64:
  from: fp8_overlap
  parallel: {tp: 4, pp: 8, vpp: 5}
  megatron:
    pipeline_model_parallel_layout: "Et*2|(t*2|)*34,t*3|(t*2|)*3,tL"
