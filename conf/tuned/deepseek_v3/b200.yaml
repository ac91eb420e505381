# DeepSeek-V3 on B200.

bf16@256:
  from: [hybridep, repeatable_attention]
  global_batch_size: 4096
  parallel: {pp: 8, ep: 8}
  megatron:
    pipeline_model_parallel_layout: Et*8|(t*8|)*6t*5mL
    recompute_modules: [mla_up_proj]

fp8_cs@256:
  from: bf16@256

fp8_mx@256:
  from: [bf16@256, sixteen_stages, attention_graphs]
  parallel: {vpp: 2}

# NCCL EP across two nodes, with the whole step in one graph.
fp8_mx@256/ep16_ncclep_fullcg:
  from: [bf16@256, swiglu_step_graph, urgent_ep_overlap, early_free, sixteen_stages]
  parallel: {vpp: 2, ep: 16}
  engine: {timeout_minutes: 30}
  megatron:
    moe_flex_dispatcher_backend: ncclep
    recompute_modules: [mla_up_proj, mlp, core_attn]
    moe_expert_rank_capacity_factor: 1.2
  env: {NCCL_EP_HT_EM_PULL_PUSH: 0}

# NCCL EP in place of HybridEP.
fp8_mx@256/ep8_ncclep:
  from: fp8_mx@256
  engine: {timeout_minutes: 30}
  megatron:
    moe_flex_dispatcher_backend: ncclep
    recompute_modules: [mla_up_proj, mlp, core_attn]
  env: {NVTE_CUTEDSL_FUSED_GROUPED_MLP: 1}

# The small batch that these GPUs would get as a part of a much larger job.
fp8_mx@256/large_scale:
  from: [bf16@256, sixteen_stages]
  global_batch_size: 256
  parallel: {pp: 16}

nvfp4@256:
  from: [bf16@256, sixteen_stages]
  parallel: {vpp: 2}
  precision: {quantized_weights: false}
  megatron: {recompute_modules: [mla_up_proj, layernorm, moe_act]}
