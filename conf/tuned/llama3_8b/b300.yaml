# Llama-3 8B on B300.

bf16@8:
  from: [gb200:bf16@8, b300]
  micro_batch_size: 4

fp8_cs@8:
  from: [vrnvl72:fp8_cs@8, b300]

fp8_mx@8:
  from: fp8_cs@8

nvfp4@8:
  from: [b200:nvfp4@8, b300]
