# @package _global_
defaults: [/experiment/grpo/qwen3_32b_4n8g, _self_]

grpo:
  generation: {gpus: 32, tp: 4}
