# A snapshot of the GPU's allocator, for pytorch.org/memory_viz.
defaults: [none, _self_]

kind: memory
