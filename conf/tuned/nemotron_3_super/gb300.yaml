# Nemotron 3 Super on GB300 NVL72.

bf16@64:
  from: [ncclep, layer_graphs]
  parallel: {ep: 64}

fp8_mx@64:
  from: [graphed_step, fp8_attention]
  parallel: {ep: 8}

nvfp4@64:
  from: gb200:nvfp4@64
  parallel: {tp: 1}
