# cuDNN's norm kernels, which can also quantize their output.
cudnn: true
