# @package _global_
defaults: [/experiment/grpo/llama31_8b_2n8g, _self_]

gpus: 8
parallel: {pp: 1}
grpo:
  generation: {gpus: 8}
