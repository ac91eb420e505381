# Figures from NVIDIA's dgxc-benchmarking, NeMo-RL and aiconfigurator tables.
description: GB200 NVL72
device_pattern: '\bGB200\b'
capability: 10.0
memory_gib: 185.0
memory_gb_s: 8000
peak_tflops: {fp32: 80, tf32: 1250, bf16: 2450, fp8: 4900, fp4: 9800}
gpus_per_node: 4
nvlink_domain: 72
nvlink_gb_s: 1800
network_gbit_s: 400
