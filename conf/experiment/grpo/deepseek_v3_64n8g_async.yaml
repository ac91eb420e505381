# @package _global_
defaults: [/experiment/grpo/deepseek_v3_32n8g, _self_]

grpo:
  generation: {gpus: 256, tp: 8, ep: 32}
