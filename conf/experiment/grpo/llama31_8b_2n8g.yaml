# @package _global_
defaults:
  - /experiment/grpo/shared/common
  - /experiment/grpo/shared/recompute
  - override /model: llama31_8b
  - override /hw: h100

gpus: 16
seq_length: 4096
parallel: {pp: 2}
grpo:
  loss:
    importance_sampling: true
