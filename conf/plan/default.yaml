check_memory: true # false turns the refusal of a job that is predicted not to fit into a warning
tokens: null # the budget that days and GPU-hours are shown for; that of `steps`
explain: null # a key, a list or a pattern such as parallel.*: show who set it, and what that replaced

# What share of its peaks a GPU reaches. `benchmarks/planning/calibrate.py` fits them to published figures.
efficiencies:
  all:
    gemm: 0.7 # of the BF16 peak, for a GEMM's arithmetic
    narrow: 0.9 # a format with n times the BF16 peak is n to this power times as fast
    attention: 0.5 # of the BF16 peak
    memory: 0.7 # of the memory bandwidth
    scan: 0.4 # of that again, for Mamba's kernels
    nvlink: 0.7
    network: 0.75
    overlap: 0.75 # of a transfer that runs beside computing, the share that costs no time
    launch_us: 30 # of the host, for each kernel that no graph holds
