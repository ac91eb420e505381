# @package _global_
megatron:
  bf16: false
