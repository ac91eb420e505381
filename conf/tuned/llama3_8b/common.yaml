# Llama-3 8B: what its recipes share. The model fits one GPU, so most of them are plain data parallelism.

all:
  megatron:
    bucket_size: 134217728
