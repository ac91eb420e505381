# @package _global_
# FP8 with one scale a tensor, taken from the history of its largest value.
defaults: [bf16, _self_]

precision:
  quantized_weights: true
megatron:
  fp8: hybrid
  fp8_recipe: delayed
  fp8_amax_history_len: 1024
  fp8_amax_compute_algo: max
