# Qwen3-30B-A3B: what its recipes share. It needs no tensor or pipeline parallelism.

all:
  parallel: {ep: 8}
  megatron:
    bucket_size: 134217728
    bias_dropout_fusion: false

# Only the routing is captured.
router_graphs:
  graphs: {impl: transformer_engine, modules: [moe_router, moe_preprocess]}

graphed_step:
  from: [ncclep, swiglu_step_graph, urgent_ep_overlap, cluster_margin, fp8_attention]
