# Nemotron 3 Nano on B200.

bf16@8:
  from: gb200:bf16@8

fp8_mx@8:
  from: [bf16@8, hybridep]

nvfp4@8:
  from: bf16@8
