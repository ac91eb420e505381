# A torch profiler trace, for Perfetto or chrome://tracing.
defaults: [none, _self_]

kind: trace
