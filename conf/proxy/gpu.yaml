# The same widths, with as many layers and experts as fit the one GPU that is here.
kind: gpu
sizes:
  micro_batch_size: 1
  global_batch_size: 4
  model.num_layers: 8
  model.num_moe_experts: 128
