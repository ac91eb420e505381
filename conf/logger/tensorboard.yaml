# Every run writes metrics.jsonl. These trackers get the same figures.
tensorboard: true
wandb: false
project: hydratron # of Weights & Biases, like the next two
entity: null # your default one
offline: false # keep the run in its folder, for `wandb sync`
