# Nemotron 3 Ultra on GB300 NVL72.

fp8_mx@256:
  from: [one_rack, cudnn_norms, mxfp8_dispatch]
  parallel: {gtp: 64}
  megatron: {min_offloaded_tensor_size: 500000000}

nvfp4@256:
  from: [one_rack, bf16_tail]
  parallel: {gtp: 64}
  megatron: {min_offloaded_tensor_size: 500000000}
