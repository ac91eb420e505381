# Transformer Engine captures parts of each layer.
impl: transformer_engine
