# @package _global_
# Qwen3-30B-A3B cut to four layers: 128 small experts, with 512 tokens each.
defaults:
  - speed_test
  - override /model: qwen3_30b_a3b

micro_batch_size: 2
global_batch_size: 16
model:
  num_layers: 4
megatron:
  moe_router_force_load_balancing: true
