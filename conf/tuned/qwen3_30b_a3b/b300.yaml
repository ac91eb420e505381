# Qwen3-30B-A3B on B300.

bf16@8:
  from: [gb300:bf16@8, b300]

fp8_cs@8:
  from: [gb300:fp8_cs@8, b300]

fp8_mx@8:
  from: [gb300:fp8_mx@8, b300]

nvfp4@8:
  from: fp8_cs@8
