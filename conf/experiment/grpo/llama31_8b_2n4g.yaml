# @package _global_
defaults:
  - /experiment/grpo/llama31_8b_2n8g
  - override /hw: gb200

gpus: 8
parallel: {pp: 1}
