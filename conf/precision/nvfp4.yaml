# @package _global_
# NVFP4: E2M1 values with an E4M3 scale for each 16. Native from Blackwell on.
defaults: [bf16, _self_]

precision:
  quantized_weights: true
megatron:
  fp4: e2m1
  fp4_recipe: nvfp4
