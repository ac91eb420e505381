# @package _global_
defaults: [/experiment/grpo/qwen3_30b_4n4g, _self_]

grpo:
  generation: {gpus: 16}
