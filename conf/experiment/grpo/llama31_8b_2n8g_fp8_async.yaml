# @package _global_
defaults:
  - /experiment/grpo/llama31_8b_2n8g_async
  - override /precision: fp8_sc

megatron:
  fp8: e4m3
env:
  NVTE_FP8_BLOCK_SCALING_FP32_SCALES: 1
