# @package _global_
defaults:
  - /experiment/grpo/deepseek_v3_64n8g_async
  - override /precision: fp8_sc

model:
  moe_router_dtype: fp32
grpo:
  generation: {tp: 4, ep: 64, batch_size: 32}
megatron:
  fp8: e4m3
env:
  NVTE_FP8_BLOCK_SCALING_FP32_SCALES: 1
