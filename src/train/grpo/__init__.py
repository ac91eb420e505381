"""Reinforcement learning with GRPO: a task for the training loop, and the ranks that generate for it."""
