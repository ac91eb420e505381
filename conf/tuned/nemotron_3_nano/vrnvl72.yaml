# Nemotron 3 Nano on Vera Rubin NVL72.

bf16@8:
  from: [ncclep, step_graph]
  micro_batch_size: 4
  megatron:
    moe_flex_dispatcher_num_sms: 64
    moe_expert_rank_capacity_factor: 1.2
    moe_paged_stash: false
    use_transformer_engine_op_fuser: true
    moe_router_fusion: true

fp8_mx@8:
  from: [bf16@8, cluster_margin, fp8_attention]
  env: {NCCL_EP_COMBINE_SMS: 128}

nvfp4@8:
  from: gb300:nvfp4@8
