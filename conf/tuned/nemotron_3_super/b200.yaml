# Nemotron 3 Super on B200.

bf16@64:
  from: [ncclep, layer_graphs]
  parallel: {tp: 2, ep: 8}
  graphs: {modules: [mamba, attn, moe_router, moe_preprocess]}
  megatron:
    recompute_granularity: selective
    recompute_modules: [moe_act, layernorm, core_attn]

fp8_mx@64:
  from: [graphed_step, fp8_attention]
  parallel: {tp: 2, ep: 8}

nvfp4@64:
  from: [graphed_step, mixed_nvfp4]
  parallel: {tp: 2, ep: 8}
  megatron:
    recompute_granularity: selective
    recompute_modules: [moe_act, layernorm]
    moe_expert_rank_capacity_factor: 1.2
