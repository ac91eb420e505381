# @package _global_
defaults: [/experiment/grpo/qwen3_30b_4n8g, _self_]

gpus: 16
parallel: {pp: 2}
grpo:
  generation: {gpus: 16, tp: 2}
