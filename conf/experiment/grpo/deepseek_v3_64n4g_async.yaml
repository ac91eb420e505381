# @package _global_
defaults: [/experiment/grpo/deepseek_v3_32n4g, _self_]

grpo:
  generation: {gpus: 128, tp: 4, ep: 16}
