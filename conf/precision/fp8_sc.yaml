# @package _global_
# FP8 with a scale for each 128x128 block of a weight and each 128 values of an activation.
defaults: [bf16, _self_]

megatron:
  fp8: hybrid
  fp8_recipe: blockwise
