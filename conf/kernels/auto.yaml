# Ours become the default where whole steps have been measured with them. So far that is nowhere.
fused: null
use: null # names of kernels; all that apply
fp8_head: false
