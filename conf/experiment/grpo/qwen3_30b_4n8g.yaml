# @package _global_
defaults:
  - /experiment/grpo/shared/common
  - override /model: qwen3_30b_a3b
  - override /hw: h100

gpus: 32
seq_length: 4096
parallel: {ep: 8}
model:
  moe_router_dtype: fp64
optim:
  lr: 3.0e-7
  weight_decay: 0.01
  warmup_steps: 50
