# Each model family, shrunk, on any CPU. The tokens are synthetic, because the built-in text differs between
# Python releases.
version: 1
overrides: >-
  hw=cpu proxy=tiny data=mock steps=12 seq_length=64 global_batch_size=8 micro_batch_size=8 optim.lr=2e-3
  validation.batches=1 checkpoint.every=0
thresholds:
  warmup_share: 0
  stray_steps: 0
  step_loss: 0.005
  final_loss: 0.005
  grad_norm: 0.02
  slowdown: null # CI machines are shared
  memory: null
runs:
  llama: model=llama31_8b
  qwen3: model=qwen3_0p6b
  qwen3_moe: model=qwen3_30b_a3b
  deepseek: model=deepseek_v3
  nemotron: model=nemotron_3_super
  glm: model=glm45_air
  gpt_oss: model=gpt_oss_20b
  # At the others' rate, it magnifies the differences between processors' rounding beyond the thresholds.
  qwen3_next: model=qwen3_next_80b_a3b optim.lr=2e-4
