# Figures from NVIDIA's dgxc-benchmarking, NeMo-RL and aiconfigurator tables.
description: GB300 NVL72
device_pattern: '\bGB300\b'
capability: 10.3
memory_gib: 277.5
memory_gb_s: 8000
peak_tflops: {fp32: 80, tf32: 1250, bf16: 2450, fp8: 4900, fp4: 14700}
gpus_per_node: 4
nvlink_domain: 72
nvlink_gb_s: 1800
network_gbit_s: 800
