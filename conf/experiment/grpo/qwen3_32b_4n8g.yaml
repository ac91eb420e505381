# @package _global_
defaults:
  - /experiment/grpo/shared/common
  - override /model: qwen3_32b
  - override /hw: h100

gpus: 32
seq_length: 4096
parallel: {tp: 4, pp: 4}
optim:
  lr: 3.0e-7
  weight_decay: 0.01
