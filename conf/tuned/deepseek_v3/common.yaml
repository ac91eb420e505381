# DeepSeek-V3: what its recipes share.

all:
  from: bf16_optimizer
  engine: {experimental: true}
  megatron:
    bucket_size: 134217728
    recompute_granularity: selective
    recompute_modules: []

# Four layers a stage. The last one has a single layer, beside MTP and the loss.
sixteen_stages:
  megatron:
    pipeline_model_parallel_layout: Et*4|(t*4|)*14tmL

# The same, with that single layer moved to the first stage.
sixteen_stages_light_end:
  megatron:
    pipeline_model_parallel_layout: Et*5|(t*4|)*14mL

# The fastest form on Blackwell: the whole step in one graph, with the all-to-all hidden and attention in FP8.
graphed_step:
  from: [swiglu_step_graph, urgent_ep_overlap, fp8_attention]

# Attention and routing in graphs. The MLPs of the three dense layers stay outside.
attention_graphs:
  graphs: {impl: transformer_engine, modules: [attn, moe_router, moe_preprocess]}

# Whether attention's backward pass may sum in any order.
repeatable_attention:
  env: {NVTE_ALLOW_NONDETERMINISTIC_ALGO: 0}

fastest_attention:
  env: {NVTE_ALLOW_NONDETERMINISTIC_ALGO: 1}

mxfp8_e4m3_attention:
  from: mxfp8_attention
  env: {NVTE_DPA_FP8_FORMAT: E4M3}

# No pipeline: FSDP shards the weights, and attention's activations wait on the host.
fsdp:
  megatron:
    use_megatron_fsdp: true
    fine_grained_activation_offloading: true
    offload_modules: [core_attn, attn_proj]
    recompute_modules: [layernorm, mla_up_proj]

# Gradients are reduced after the backward pass, and only the weights' gather is overlapped.
late_reduction:
  megatron:
    overlap_grad_reduce: false
    overlap_param_gather: true

# The variant `proxy`: three dense layers and ten with experts.
thirteen_layers:
  model: {num_layers: 13}

# Vera Rubin in MXFP8: more of the step is fused, and each phase of NCCL EP has its own share of the SMs.
rubin_kernels:
  graphs: {warmup_steps: 2}
  engine: {gc_every: 500, gloo_groups: false}
  megatron:
    use_grouped_gemm_for_shared_expert: true
    moe_shared_expert_glu_interleave_size: 32
    use_fused_mla_kv_rope_quant: true
    fused_residual_rmsnorm: true
    mla_down_proj_fusion: true
    moe_router_padding_for_quantization: true
    moe_combine_bwd_dtype: mxfp8
    optimizer_cuda_graph: true
  env:
    NCCL_EP_PREPROCESS_NUM_SMS: 80
    NCCL_EP_DISPATCH_SMS: 32
    NCCL_EP_SHUFFLE_SMS: 128
    NCCL_EP_COMBINE_SMS: 24
    NCCL_EP_PROLOG_EPILOG_SMS: 148
    NCCL_EP_HT_UNFUSED_SYNC: 1
    NVTE_EP_FUSED_PREPARE_DISPATCH: 1
    NVTE_EXT_MARGIN_SM: 16
    NVTE_FWD_LAYERNORM_SM_MARGIN: 0
    NVTE_BWD_LAYERNORM_SM_MARGIN: 0
    NVTE_CUDNN_MXFP8_NORM_OUTPUT_IN_INPUT_DTYPE: 1
    NVTE_MXFP8_PER_TILE_SWIZZLE: 1
    TORCH_DIST_USE_NCCL2: 0
