# @package _global_
# Megatron-FSDP: weights, gradients and optimizer state are all sharded. Expert parallelism is left as it is.
parallel: {tp: 1, pp: 1, vpp: null, cp: 1, gtp: 1}
megatron:
  use_megatron_fsdp: true
  data_parallel_sharding_strategy: optim_grads_params
