# Llama-3.1 405B: what its recipes share.

all:
  megatron:
    bucket_size: 134217728
    # The embedding and the loss each take a layer's place: 126 + 2 divides well.
    account_for_embedding_in_pipeline_split: true
    account_for_loss_in_pipeline_split: true

# No pipeline: FSDP, with the activations of 40 layers on the host.
fsdp:
  from: dense_fsdp
  megatron:
    cpu_offloading: true
    cpu_offloading_num_layers: 40

# The SMs of each overlapped collective.

h100_overlap:
  from: tp_overlap
  engine:
    tp_overlap:
      qkv_dgrad: {num_sm: 2}
      fc1_wgrad: {num_sm: 2}
      proj_fprop: {num_sm: 24}
      fc2_fprop: {num_sm: 8}

h100_fp8_overlap:
  from: ring_tp_overlap
  engine:
    tp_overlap:
      qkv_dgrad: {num_sm: 2}
      fc1_wgrad: {num_sm: 2}

blackwell_overlap:
  from: tp_overlap
  engine:
    tp_overlap:
      qkv_dgrad: {num_sm: 8}
      fc1_wgrad: {num_sm: 2}
      proj_fprop: {num_sm: 32}
      fc2_fprop: {num_sm: 8}

blackwell_fp8_overlap:
  from: ring_tp_overlap
  engine:
    tp_overlap:
      qkv_dgrad: {num_sm: 8}
      qkv_wgrad: {num_sm: 32}
      fc1_wgrad: {num_sm: 8}
