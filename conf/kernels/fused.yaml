defaults: [auto, _self_]

fused: true
