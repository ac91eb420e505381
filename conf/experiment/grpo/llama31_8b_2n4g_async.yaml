# @package _global_
defaults: [/experiment/grpo/llama31_8b_2n4g, _self_]

gpus: 4
grpo:
  generation: {gpus: 4}
