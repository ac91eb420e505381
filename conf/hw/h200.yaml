# Figures from NVIDIA's dgxc-benchmarking, NeMo-RL and aiconfigurator tables.
description: H200 SXM
device_pattern: '\bH200\b(?! NVL)'
capability: 9.0
memory_gib: 140.4
memory_gb_s: 4800
peak_tflops: {fp32: 67, tf32: 494.5, bf16: 989.5, fp8: 1978}
gpus_per_node: 8
nvlink_domain: 8
nvlink_gb_s: 900
network_gbit_s: 400
