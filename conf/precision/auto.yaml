# BF16 on a GPU, and FP32 on a CPU.
{}
