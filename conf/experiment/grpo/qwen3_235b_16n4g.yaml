# @package _global_
defaults:
  - /experiment/grpo/qwen3_235b_16n8g
  - override /hw: gb200

gpus: 64
parallel: {pp: 4}
megatron:
  num_layers_in_first_pipeline_stage: 23
  num_layers_in_last_pipeline_stage: 23
