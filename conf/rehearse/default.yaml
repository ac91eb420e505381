stage: null # the pipeline rank to play; the fullest
micro_batches: null # in a step; the job's own, but no more than reach its peak memory
steps: 2 # that are timed, after the first step and any capture of CUDA graphs
