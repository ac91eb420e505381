# One H100 or H200, with Transformer Engine: convergence and memory on each fast path.
version: 1
needs: h100
overrides: >-
  proxy=tiny recipe=none data=mock steps=20 seq_length=512 global_batch_size=8 micro_batch_size=4 optim.lr=1e-3
  validation.batches=1 data.workers=0 checkpoint.every=0 ++env.TORCHDYNAMO_DISABLE=1
minutes: 1
thresholds:
  warmup_share: 0
  step_loss: 0.02
  final_loss: 0.02
  grad_norm: 0.1
  slowdown: null # models this small wait for the host
runs:
  llama_graphs: model=llama31_8b precision=bf16 graphs=te norm=cudnn kernels=fused
  qwen3_moe_fp8: model=qwen3_30b_a3b precision=fp8_cs kernels=fused
  deepseek_fp8_stock: model=deepseek_v3 precision=fp8_sc kernels=stock
  nemotron: model=nemotron_3_super precision=bf16 kernels=fused
