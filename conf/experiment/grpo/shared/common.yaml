# @package _global_
# What the GRPO recipes share. Their batches, layouts and optimizers are those of NVIDIA's NeMo-RL performance
# recipes (commit 8c00f6b81). A name ends in the nodes and the GPUs a node. See docs/grpo.md.
action: grpo
recipe: none
steps: 10
micro_batch_size: 1
grpo:
  prompts_per_step: 64
  answers_per_prompt: 32
  updates_per_step: 4
  loss:
    kl_weight: 0.01
optim:
  lr: 5.0e-7
  warmup_steps: 2
