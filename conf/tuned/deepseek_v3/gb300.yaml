# DeepSeek-V3 on GB300 NVL72.

bf16@256:
  from: [ncclep, cudnn_norms, sixteen_stages, attention_graphs]
  global_batch_size: 4096
  parallel: {pp: 4, vpp: 4, ep: 64}
  megatron: {recompute_modules: [moe_act]}
  env: {TORCH_CPP_LOG_LEVEL: ERROR}

# FSDP in place of a pipeline.
bf16@64/fsdp:
  from: [hybridep, fsdp]
  micro_batch_size: 2
  global_batch_size: 256
  parallel: {ep: 64}

fp8_cs@256:
  from: [hybridep, sixteen_stages]
  micro_batch_size: 2
  global_batch_size: 4096
  parallel: {pp: 2, vpp: 8, ep: 32}
  megatron: {recompute_modules: [mla_up_proj]}

fp8_mx@256:
  from: [ncclep, graphed_step, cluster_margin, cudnn_norms, sixteen_stages]
  global_batch_size: 4096
  parallel: {pp: 2, vpp: 8, ep: 32}
  megatron: {fp8_output_proj: true}

# For runs that repeat bit for bit.
fp8_mx@256/deterministic:
  from: fp8_mx@256
  megatron: {deterministic_mode: true}

# FSDP in place of a pipeline.
fp8_mx@64/fsdp:
  from: [bf16@64/fsdp, ncclep, cudnn_norms]
  model: {moe_router_dtype: bf16}
  megatron: {fp8_output_proj: true}

# FSDP within each rack, and only the optimizer sharded across the four.
fp8_mx@256/hsdp:
  from: [hybridep, fsdp, swiglu_step_graph, urgent_ep_overlap, cudnn_norms]
  global_batch_size: 15360
  model: {moe_router_dtype: bf16}
  parallel: {ep: 64}
  megatron:
    num_distributed_optimizer_instances: 4
    data_parallel_sharding_strategy: optim_grads
    expert_data_parallel_sharding_strategy: optim_grads_params
    fsdp_all_gather_in_start_param_sync: false
    outer_dp_sharding_strategy: optim
    expert_outer_dp_sharding_strategy: optim
    fp8_output_proj: true
    fused_residual_rmsnorm: true
    moe_use_grouped_tensor: true
    moe_hybridep_num_sms_preprocessing: 32
    moe_expert_rank_capacity_factor: 5
    mla_down_proj_fusion: true
    align_param_gather: true
    recompute_granularity: null
    recompute_modules: null
  env: {NVTE_CUDNN_MXFP8_NORM_OUTPUT_IN_INPUT_DTYPE: 0}

# The small batch that these GPUs would get as a part of a much larger job.
fp8_mx@256/large_scale:
  from: fp8_mx@256
  global_batch_size: 256
  parallel: {pp: 4, vpp: 4, ep: 64}

# Version 2 of Megatron-FSDP.
fp8_mx@64/mfsdpv2:
  from: [ncclep, fsdp, swiglu_step_graph, early_free, cudnn_norms]
  global_batch_size: 64
  model: {moe_router_dtype: bf16}
  parallel: {ep: 64}
  megatron:
    megatron_fsdp_version: 2
    fsdp_all_gather_in_start_param_sync: false
    fp8_output_proj: true
    overlap_grad_reduce: false

# A shallower model, which stands in for the whole on few GPUs.
fp8_mx@64/proxy:
  from: [ncclep, graphed_step, cluster_margin, cudnn_norms, fastest_attention, thirteen_layers]
  global_batch_size: 4096
  parallel: {ep: 32}
  megatron: {fp8_output_proj: true}

nvfp4@256:
  from: [ncclep, graphed_step, early_free, cudnn_norms, sixteen_stages_light_end, mxfp8_e4m3_attention]
  global_batch_size: 4096
  parallel: {pp: 2, vpp: 8, ep: 32}
  megatron: {mla_down_proj_fusion: true}
