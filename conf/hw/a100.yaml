# Figures from NVIDIA's dgxc-benchmarking, NeMo-RL and aiconfigurator tables.
description: A100 SXM 80GB
device_pattern: '\bA100.SXM4.80GB\b'
capability: 8.0
memory_gib: 80.0 # from the label; no reading at hand
memory_gb_s: 2039
peak_tflops: {fp32: 19.5, tf32: 156, bf16: 312}
gpus_per_node: 8
nvlink_domain: 8
nvlink_gb_s: 600
network_gbit_s: 200
