# Nemotron 3.5 Lightning on GB200 NVL72.

bf16@8:
  from: b200:bf16@8

fp8_mx@8:
  from: [bf16@8, fp8_attention, cluster_margin]
  megatron: {use_transformer_engine_op_fuser: true}

fp8_mx@8/fsdp:
  from: hybridep
  micro_batch_size: 3
  global_batch_size: 384
  megatron:
    use_megatron_fsdp: true
    use_te_rng_tracker: true
    moe_flex_dispatcher_num_sms: 16

nvfp4@8:
  from: b200:nvfp4@8
