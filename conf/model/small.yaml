# @package _global_
# A Llama of 0.7M parameters over bytes. It learns in a minute on a laptop's CPU.
model:
  pretraining_seq_length: 128
  num_layers: 4
  hidden_size: 128
  ffn_hidden_size: 256
  num_attention_heads: 4
  num_query_groups: 2
  vocab_size: 257
  init_method_std: 0.04
optim:
  lr: 3.0e-3
