# Nemotron 3 Super on Vera Rubin NVL72.

bf16@64:
  from: gb300:bf16@64

fp8_mx@64:
  from: gb300:fp8_mx@64

nvfp4@64:
  from: gb300:nvfp4@64
  env: {NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM: 1}
