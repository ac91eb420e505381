# Figures from NVIDIA's dgxc-benchmarking, NeMo-RL and aiconfigurator tables.
description: B200 (HGX)
device_pattern: '\bB200\b'
capability: 10.0
memory_gib: 179.0 # from the label; no reading at hand
memory_gb_s: 7700
peak_tflops: {fp32: 75, tf32: 1100, bf16: 2250, fp8: 4500, fp4: 9000}
gpus_per_node: 8
nvlink_domain: 8
nvlink_gb_s: 1800
network_gbit_s: 400
