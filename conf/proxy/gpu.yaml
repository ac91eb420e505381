# The same widths, with as many layers and experts as fit the one GPU that is here.
kind: gpu
sizes:
  steps: 50
  optim.lr: 2.0e-5 # so short a warm-up cannot take the real rate at these widths
  micro_batch_size: 1
  global_batch_size: 4
  model.num_layers: 8
  model.num_moe_experts: 128
