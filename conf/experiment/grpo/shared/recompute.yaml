# @package _global_
megatron:
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1
