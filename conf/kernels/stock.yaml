defaults: [auto, _self_]

fused: false
