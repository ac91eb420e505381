# Nemotron 3 Nano on B300.

bf16@8:
  from: [graphed_layers, b300]
  micro_batch_size: 4

fp8_mx@8:
  from: bf16@8

nvfp4@8:
  from: bf16@8
