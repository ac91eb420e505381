# @package _global_
defaults: [/experiment/grpo/qwen3_235b_16n4g, _self_]

parallel: {tp: 4, cp: 1}
grpo:
  generation: {gpus: 64, tp: 4, ep: 8}
