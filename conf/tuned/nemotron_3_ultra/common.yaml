# Nemotron 3 Ultra: what its recipes share. The experts' activations wait on the host.

all:
  from: ncclep
  global_batch_size: 256
  optim: {lr: 8.0e-4, min_lr: 8.0e-6}
  engine: {high_priority_groups: [ep], timeout_minutes: 30}
  megatron:
    attention_backend: fused
    calculate_per_token_loss: true
    cross_entropy_fusion_impl: native
    num_buckets: 48
    use_transformer_engine_op_fuser: true
    moe_router_padding_for_quantization: true
    recompute_granularity: selective
    recompute_modules: [moe_act]
    fine_grained_activation_offloading: true
    offload_modules: [fused_group_mlp]

# No pipeline: TP x GTP shards the dense weights over 64 GPUs of a rack, as EP does the experts.
one_rack:
  parallel: {ep: 64}
  graphs: {impl: local, modules: [attn, mamba, moe_preprocess, moe_router]}
  megatron:
    gtp_remat_nccl_ub: [ag, rs]
    mamba_kernel_backend: cudnn

# Tokens travel to the experts, and their gradients back, in MXFP8.
mxfp8_dispatch:
  megatron:
    moe_dispatch_fwd_dtype: mxfp8
    moe_combine_bwd_dtype: mxfp8

bf16_tail:
  megatron:
    first_last_layers_bf16: true
    num_layers_at_start_in_bf16: 0
    num_layers_at_end_in_bf16: 16
