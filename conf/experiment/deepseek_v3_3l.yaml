# @package _global_
# DeepSeek-V3's widths on one GPU: a dense layer, then two with 16 large experts of 2048 tokens each.
defaults:
  - speed_test
  - override /model: deepseek_v3

micro_batch_size: 1
global_batch_size: 16
model:
  num_layers: 3
  first_dense_layers: 1
  num_moe_experts: 16
  moe_router_num_groups: null
  moe_router_group_topk: null
  mtp_num_layers: null
  vocab_size: 32768
  make_vocab_size_divisible_by: 128
megatron:
  moe_router_force_load_balancing: true
