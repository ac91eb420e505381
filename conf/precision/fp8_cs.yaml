# @package _global_
# FP8 with one scale a tensor, taken from its current values.
defaults: [bf16, _self_]

precision:
  quantized_weights: true
megatron:
  fp8: hybrid
  fp8_recipe: tensorwise
