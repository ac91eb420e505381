# Llama-3 70B: what its recipes share.

all:
  global_batch_size: 256
  megatron:
    bucket_size: 134217728

# No model parallelism at all: FSDP, with the activations of some layers on the host where memory is short.
fsdp:
  from: dense_fsdp
  megatron:
    fsdp_double_buffer: true
    suggested_communication_unit_size: 800000000

# The SMs of each overlapped collective.

h100_overlap:
  from: tp_overlap
  engine:
    tp_overlap:
      qkv_dgrad: {num_sm: 4}
      fc1_wgrad: {num_sm: 4}
      proj_fprop: {num_sm: 24}

blackwell_overlap:
  from: tp_overlap
  engine:
    tp_overlap:
      fc1_wgrad: {num_sm: 4}
      proj_fprop: {num_sm: 32}

fp8_overlap:
  from: ring_tp_overlap
  engine:
    tp_overlap:
      qkv_dgrad: {num_sm: 4}
      fc1_wgrad: {num_sm: 4}
