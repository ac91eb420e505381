# @package _global_
defaults:
  - /experiment/grpo/shared/common
  - /experiment/grpo/shared/recompute
  - override /model: qwen3_235b_a22b
  - override /hw: h100

gpus: 128
seq_length: 8192
parallel: {tp: 2, pp: 8, cp: 2, ep: 16}
model:
  moe_router_dtype: fp64
grpo:
  prompts_per_step: 16
  updates_per_step: 1
  loss:
    importance_sampling: true
megatron:
  num_layers_in_first_pipeline_stage: 11
  num_layers_in_last_pipeline_stage: 11
env:
  NCCL_NVLS_ENABLE: 0
