# Llama-3 70B on B300.

bf16@64:
  from: [fsdp, b300]

fp8_cs@64:
  from: bf16@64

fp8_mx@64:
  from: [gb300:fp8_mx@64, b300]

nvfp4@64:
  from: fp8_mx@64
