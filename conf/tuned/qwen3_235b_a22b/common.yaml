# Qwen3-235B-A22B: what its recipes share.

all:
  megatron:
    bucket_size: 134217728
    bias_dropout_fusion: false
    # The embedding and the loss each take a layer's place: 94 + 2 divides well.
    account_for_embedding_in_pipeline_split: true
    account_for_loss_in_pipeline_split: true

graphed_step:
  from: [swiglu_step_graph, ep_overlap, cluster_margin]

narrow_norm_margin:
  env: {NVTE_FWD_LAYERNORM_SM_MARGIN: 16, NVTE_BWD_LAYERNORM_SM_MARGIN: 16}
