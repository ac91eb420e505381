# Nemotron 3 Nano on GB300 NVL72.

bf16@8:
  from: [graphed_layers, ncclep]
  micro_batch_size: 4
  megatron: {moe_flex_dispatcher_num_sms: 16}

fp8_mx@8:
  from: [bf16@8, cluster_margin, fp8_attention]
  megatron: {use_transformer_engine_op_fuser: true}

nvfp4@8:
  from: graphed_layers
  micro_batch_size: 4
