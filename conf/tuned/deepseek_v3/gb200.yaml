# DeepSeek-V3 on GB200 NVL72.

bf16@256:
  from: [ncclep, cudnn_norms, sixteen_stages, attention_graphs, repeatable_attention]
  global_batch_size: 4096
  parallel: {pp: 4, vpp: 4, ep: 64}
  megatron: {recompute_modules: [mla_up_proj]}
  env: {TORCH_CPP_LOG_LEVEL: ERROR}

fp8_cs@256:
  from: [hybridep, sixteen_stages, attention_graphs, repeatable_attention]
  global_batch_size: 4096
  parallel: {pp: 4, vpp: 4, ep: 64}
  megatron: {recompute_modules: [mlp]}

# Each rack holds one pipeline rank, with its experts spread over 64 GPUs.
fp8_mx@256:
  from: [ncclep, swiglu_step_graph, urgent_ep_overlap, cluster_margin, cudnn_norms, sixteen_stages,
         repeatable_attention]
  global_batch_size: 4096
  parallel: {pp: 4, vpp: 4, ep: 64}
  megatron:
    recompute_modules: [mla_up_proj]
    fp8_output_proj: true

# The small batch that these GPUs would get as a part of a much larger job.
fp8_mx@256/large_scale:
  from: fp8_mx@256
  global_batch_size: 256

nvfp4@256:
  from: [ncclep, graphed_step, early_free, cudnn_norms, sixteen_stages, repeatable_attention,
         mxfp8_e4m3_attention]
  global_batch_size: 4096
  parallel: {pp: 4, vpp: 4, ep: 64}
  megatron:
    recompute_modules: [mla_up_proj, mlp]
    mla_down_proj_fusion: true
    store_param_remainders: false
    optimizer_cuda_graph: true
    moe_paged_stash_buffer_size_factor_cuda: 1.1

# What proxy=node runs: one dense layer, one with all 256 experts and MTP, under FSDP on four GPUs.
fp8_mx@4/node:
  from: [fsdp, hybridep, cudnn_norms, repeatable_attention]
  steps: 50
  global_batch_size: 4
  model: {num_layers: 2, first_dense_layers: 1, moe_router_dtype: bf16}
  parallel: {ep: 4}
  optim: {warmup_steps: 2}
  validation: {every: 10, batches: 2}
  megatron:
    recompute_modules: [layernorm, mla_up_proj, moe_act]
    use_te_rng_tracker: true
  env: {NVTE_FWD_LAYERNORM_SM_MARGIN: 0, NVTE_BWD_LAYERNORM_SM_MARGIN: 0, NCCL_ALGO: Ring}
