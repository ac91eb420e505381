# @package _global_
defaults:
  - /experiment/grpo/shared/common
  - /experiment/grpo/shared/recompute
  - override /model: deepseek_v3
  - override /hw: h100

gpus: 256
seq_length: 1536
parallel: {pp: 16, ep: 16}
model:
  moe_router_dtype: fp64
grpo:
  prompts_per_step: 32
  answers_per_prompt: 16
  updates_per_step: 1
  loss:
    importance_sampling: true
megatron:
  num_layers_in_first_pipeline_stage: 3
  num_layers_in_last_pipeline_stage: 2
env:
  NCCL_NVLS_ENABLE: 0
