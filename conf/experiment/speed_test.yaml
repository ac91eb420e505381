# @package _global_
# What the workloads of docs/performance.md share: a short run on one GPU, on synthetic tokens.
recipe: none
benchmark: true
gpus: 1
steps: 12
data:
  mock: true
validation:
  every: 0
