# Transformer Engine's own norm kernels.
cudnn: false
