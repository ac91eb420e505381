"""Saving a run and taking it up again. `settings`, `defaults` and `store` need no PyTorch."""
