# Figures from NVIDIA's dgxc-benchmarking, NeMo-RL and aiconfigurator tables.
description: H100 SXM
device_pattern: '\bH100\b.*\b(HBM3|SXM5?)\b'
capability: 9.0
memory_gib: 79.6
memory_gb_s: 3350
peak_tflops: {fp32: 67, tf32: 494.5, bf16: 989.5, fp8: 1979}
gpus_per_node: 8
nvlink_domain: 8
nvlink_gb_s: 900
network_gbit_s: 400
