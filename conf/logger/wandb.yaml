defaults: [tensorboard, _self_]

wandb: true
