# @package _global_
defaults:
  - /experiment/grpo/deepseek_v3_32n8g
  - override /hw: gb200

gpus: 128
parallel: {pp: 8}
megatron:
  num_layers_in_first_pipeline_stage: 7
  num_layers_in_last_pipeline_stage: 6
