# @package _global_
# MXFP8: E4M3 values with a power-of-two scale for each 32. Native from Blackwell on.
defaults: [bf16, _self_]

precision:
  quantized_weights: true
megatron:
  fp8: e4m3
  fp8_recipe: mxfp8
