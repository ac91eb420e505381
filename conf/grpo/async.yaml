# One more GPU generates the next step's answers while this step's are trained on.
defaults: [default, _self_]

generation:
  gpus: 1
