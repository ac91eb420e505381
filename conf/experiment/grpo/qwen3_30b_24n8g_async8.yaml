# @package _global_
defaults: [/experiment/grpo/qwen3_30b_4n8g, _self_]

gpus: 128
grpo:
  generation: {gpus: 64, tp: 2, max_age: 8}
