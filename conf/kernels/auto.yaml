# Ours where they have been measured, and stock elsewhere.
fused: null
use: null # names of kernels; all that apply
fp8_head: false
