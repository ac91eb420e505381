# Nemotron 3 Nano on GB200 NVL72.

bf16@8:
  from: graphed_layers
  micro_batch_size: 2

fp8_mx@8:
  from: [bf16@8, hybridep, cluster_margin, fp8_attention]
  megatron: {use_transformer_engine_op_fuser: true}

nvfp4@8:
  from: bf16@8
