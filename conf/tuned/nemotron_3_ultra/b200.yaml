# Nemotron 3 Ultra on B200.

# Nodes of eight have no rack to shard over, so the model is cut into a pipeline.
fp8_mx@256:
  from: [layer_graphs, graph_allocator]
  parallel: {tp: 4, pp: 4, vpp: 2, ep: 32}
  graphs: {modules: [attn, mamba, moe_router]}
  megatron:
    min_offloaded_tensor_size: 350000000
    fine_grained_offloading_max_inflight_offloads: 1
    align_param_gather: false
  env: {NCCL_EP_HT_EM_PULL_PUSH: 0}

nvfp4@256:
  from: [fp8_mx@256, bf16_tail]
