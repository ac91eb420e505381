check_memory: true # false turns the refusal of a job that is predicted not to fit into a warning
tokens: null # the budget that days and GPU-hours are shown for; that of `steps`
explain: null # a key, a list or a pattern such as parallel.*: show who set it, and what that replaced

# What share of its peaks a GPU reaches. `benchmarks/planning/calibrate.py` fits them to published figures.
efficiencies:
  all:
    gemm: 0.777 # of the BF16 peak, for a GEMM's arithmetic
    narrow: 0.909 # a format with n times the BF16 peak is n to this power times as fast
    blocks: 0.93 # of that speed, where each block of values has its own scale
    attention: 0.62 # of the BF16 peak
    memory: 0.565 # of the memory bandwidth
    scan: 0.151 # of that again, for Mamba's kernels
    nvlink: 0.695
    network: 0.757
    overlap: 0.854 # of a transfer that runs beside computing, the share that costs no time
    launch_us: 20.4 # of the host, for each kernel that no graph holds
  b200: {gemm: 0.775, memory: 0.581, launch_us: 20.2}
  b300: {gemm: 0.764, memory: 0.5, launch_us: 20.3}
  gb200: {gemm: 0.758, memory: 0.467, launch_us: 20.4}
  gb300: {gemm: 0.813, memory: 0.64, launch_us: 20.3}
  h100: {gemm: 0.775, memory: 0.592, launch_us: 20.7}
