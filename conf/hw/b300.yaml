# Figures from NVIDIA's dgxc-benchmarking, NeMo-RL and aiconfigurator tables.
description: B300 (HGX)
device_pattern: '\bB300\b'
capability: 10.3
memory_gib: 268.6
memory_gb_s: 7700
peak_tflops: {fp32: 75, tf32: 1100, bf16: 2250, fp8: 4500, fp4: 13500}
gpus_per_node: 8
nvlink_domain: 8
nvlink_gb_s: 1800
network_gbit_s: 800
