# DeepSeek-V3 on B300.

bf16@256:
  from: [b200:bf16@256, b300, sixteen_stages, attention_graphs]
  parallel: {vpp: 2}

fp8_cs@256:
  from: bf16@256

fp8_mx@256:
  from: [gb200:fp8_mx@256, early_free, fp8_attention, b300]
  parallel: {pp: 8, vpp: 2, ep: 8}

# The small batch that these GPUs would get as a part of a much larger job.
fp8_mx@256/large_scale:
  from: fp8_mx@256
  global_batch_size: 256
  env: {NCCL_EP_HT_EM_PULL_PUSH: null}

nvfp4@256:
  from: [hybridep, graphed_step, cluster_margin, early_free, cudnn_norms, b300, sixteen_stages,
         repeatable_attention, mxfp8_e4m3_attention]
  global_batch_size: 4096
  parallel: {pp: 8, vpp: 2, ep: 8}
  megatron:
    moe_hybridep_num_sms_preprocessing: 32
    moe_expert_rank_capacity_factor: 1.3
    mla_down_proj_fusion: true
    store_param_remainders: false
    optimizer_cuda_graph: true
