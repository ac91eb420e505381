# @package _global_
# A Llama of 51M parameters over bytes, on the three sources that sources.py writes.
defaults:
  - override /model: small
  - _self_

vars:
  data: data # the folder of sources.py
  tokens: 2.4e+7
  length: 1024

model:
  pretraining_seq_length: ${vars.length}
  num_layers: 15
  hidden_size: 512
  ffn_hidden_size: 1536
  num_attention_heads: 4
  num_query_groups: 4
  init_method_std: 0.02

global_batch_size: 64
micro_batch_size: 32
batch_ramp:
  start: 32
  tokens: ${calc:${vars.tokens} / 16}
optim:
  lr: 1.0e-3
  schedule: constant
  z_loss: 1.0e-4
data:
  paths: [0.6, "${vars.data}/dictionary", 0.3, "${vars.data}/linux", 0.1, "${vars.data}/python"]
  mask_documents: true
validation:
  every: 100
  sets:
    dictionary: ${vars.data}/dictionary_held_out
    linux: ${vars.data}/linux_held_out
    python: ${vars.data}/python_held_out
checkpoint:
  every: 100

phases:
  - tokens: ${calc:${vars.tokens} * 5 / 8}
  - tokens: ${calc:${vars.tokens} / 4}
    data.paths: &manuals [0.3, "${vars.data}/dictionary", 0.4, "${vars.data}/linux", 0.3, "${vars.data}/python"]
  - tokens: ${calc:${vars.tokens} / 8}
    data.paths: *manuals
    seq_length: ${calc:${vars.length} * 4}
    global_batch_size: 16
    micro_batch_size: 8
    model.rope_type: yarn
    optim.schedule: cooldown
    optim.min_lr: 0
