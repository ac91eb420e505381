# Synthetic tokens, for measuring speed.
defaults: [builtin, _self_]

mock: true
