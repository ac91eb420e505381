check_memory: true # false turns the refusal of a job that is predicted not to fit into a warning
tokens: null # the budget that days and GPU-hours are shown for; that of `steps`
explain: null # a key, a list or a pattern such as parallel.*: show who set it, and what that replaced

# What share of its peaks a GPU reaches. `benchmarks/planning/calibrate.py` fits them to published figures.
efficiencies:
  all:
    gemm: 0.774 # of the BF16 peak, for a GEMM's arithmetic
    narrow: 0.908 # a format with n times the BF16 peak is n to this power times as fast
    blocks: 0.93 # of that speed, where each block of values has its own scale
    attention: 0.621 # of the BF16 peak
    memory: 0.571 # of the memory bandwidth
    scan: 0.152 # of that again, for Mamba's kernels
    nvlink: 0.694
    network: 0.761
    overlap: 0.855 # of a transfer that runs beside computing, the share that costs no time
    launch_us: 20.5 # of the host, for each kernel that no graph holds
  b200: {gemm: 0.772, memory: 0.587, launch_us: 20.2}
  b300: {gemm: 0.761, memory: 0.511, launch_us: 20.3}
  gb200: {gemm: 0.754, memory: 0.473, launch_us: 20.5}
  gb300: {gemm: 0.811, memory: 0.644, launch_us: 20.4}
  h100: {gemm: 0.772, memory: 0.597, launch_us: 21.1}
