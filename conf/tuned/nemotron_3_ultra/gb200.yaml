# Nemotron 3 Ultra on GB200 NVL72.

fp8_mx@256:
  from: [one_rack, graph_allocator, cudnn_norms, mxfp8_dispatch]
  parallel: {tp: 2, gtp: 32}
  megatron:
    gtp_remat_opt_in_modules: [moe_latent_proj]
    min_offloaded_tensor_size: 350000000
    fine_grained_offloading_max_inflight_offloads: 1

# For runs that repeat bit for bit.
fp8_mx@256/deterministic:
  from: fp8_mx@256
  megatron:
    deterministic_mode: true
    moe_combine_bwd_dtype: bf16 # NVIDIA keeps mxfp8, which Megatron-Core 0.21 refuses in this mode

nvfp4@256:
  from: [one_rack, graph_allocator, bf16_tail]
  parallel: {tp: 2, gtp: 32}
  megatron:
    min_offloaded_tensor_size: 350000000
    fine_grained_offloading_max_inflight_offloads: 1
