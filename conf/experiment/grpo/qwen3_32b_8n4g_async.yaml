# @package _global_
defaults: [/experiment/grpo/qwen3_32b_4n4g, _self_]

grpo:
  generation: {gpus: 16}
