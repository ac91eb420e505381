# Qwen3-30B-A3B on Vera Rubin NVL72.

bf16@8:
  from: gb300:bf16@8
  megatron: {fused_single_qkv_rope: true}

fp8_mx@8:
  from: gb300:fp8_mx@8
  megatron:
    fused_single_qkv_rope: true
    moe_expert_rank_capacity_factor: 1.25
    moe_paged_stash: false

nvfp4@8:
  from: [gb300:nvfp4@8, ncclep]
