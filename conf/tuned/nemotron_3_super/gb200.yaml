# Nemotron 3 Super on GB200 NVL72.

bf16@64:
  from: [ncclep, layer_graphs]
  parallel: {tp: 2, ep: 64}

fp8_mx@64:
  from: [graphed_step, fp8_attention]
  parallel: {tp: 2, ep: 16}

nvfp4@64:
  from: [graphed_step, mixed_nvfp4]
  parallel: {tp: 2, ep: 16}
  precision: {quantized_weights: false}
