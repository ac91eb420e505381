# @package _global_
# Llama-3 8B cut to eight layers: large dense GEMMs.
defaults:
  - speed_test
  - override /model: llama3_8b

micro_batch_size: 1
global_batch_size: 8
model:
  num_layers: 8
