# @package _global_
defaults:
  - /experiment/grpo/qwen3_32b_4n8g
  - override /hw: gb200

gpus: 16
parallel: {tp: 2, pp: 1}
