# DeepSeek-V3 on Vera Rubin NVL72.

bf16@256:
  from: [ncclep, sixteen_stages, attention_graphs, repeatable_attention]
  global_batch_size: 4096
  parallel: {pp: 4, vpp: 4, ep: 64}
  megatron: {recompute_modules: [moe_act]}

bf16@128:
  from: bf16@256
  global_batch_size: 2048
  parallel: {pp: 2, vpp: 8}
  megatron: {recompute_modules: [mla_up_proj]}

fp8_cs@256:
  from: [gb300:fp8_cs@256, repeatable_attention]

fp8_cs@128:
  from: gb200:fp8_cs@256
  global_batch_size: 2048
  parallel: {pp: 2, vpp: 8}

fp8_mx@256:
  from: [gb300:fp8_mx@256, early_free, fastest_attention, rubin_kernels]
  model: {moe_router_dtype: bf16}
  megatron: {moe_flex_dispatcher_num_sms: 64}

fp8_mx@128:
  from: [ncclep, swiglu_step_graph, urgent_ep_overlap, cluster_margin, cudnn_norms, sixteen_stages,
         fastest_attention]
  global_batch_size: 2048
  parallel: {pp: 2, vpp: 8, ep: 64}
  megatron: {recompute_modules: [mla_up_proj]}

# A shallower model, which stands in for the whole on few GPUs.
fp8_mx@64/proxy:
  from: [gb300:fp8_mx@64/proxy, early_free, rubin_kernels]
  model: {moe_router_dtype: bf16}
  megatron:
    moe_flex_dispatcher_num_sms: 64
    moe_dispatch_fwd_dtype: mxfp8

# A shallower model, which stands in for the whole on few GPUs.
fp8_mx@4/proxy:
  from: [ncclep, graphed_step, cluster_margin, cudnn_norms, fastest_attention, thirteen_layers]
  global_batch_size: 128
  model: {num_moe_experts: 32}
  parallel: {ep: 4}
  megatron: {mla_down_proj_fusion: true}

nvfp4@256:
  from: [gb300:nvfp4@256, fastest_attention]
  norm: {cudnn: false}

nvfp4@128:
  from: [fp8_cs@128, ncclep, fastest_attention]

# A shallower model, which stands in for the whole on few GPUs.
nvfp4@64/proxy:
  from: [ncclep, graphed_step, early_free, fastest_attention, mxfp8_e4m3_attention, thirteen_layers]
  global_batch_size: 4096
  parallel: {ep: 32}
  megatron: {mla_down_proj_fusion: true}

# A shallower model, which stands in for the whole on few GPUs.
nvfp4@4/proxy:
  from: [fp8_mx@4/proxy, mxfp8_e4m3_attention]
