# @package _global_
# Qwen3-0.6B, whole. Its output layer is a quarter of its matrix work.
defaults:
  - speed_test
  - override /model: qwen3_0p6b

micro_batch_size: 4
global_batch_size: 32
