# Megatron-Core captures parts of each layer.
impl: local
