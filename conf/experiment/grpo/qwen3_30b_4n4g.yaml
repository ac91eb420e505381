# @package _global_
defaults:
  - /experiment/grpo/qwen3_30b_4n8g
  - override /hw: gb200

gpus: 16
parallel: {ep: 16}
