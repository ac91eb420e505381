# Provisional: the rates come from reprints of NVIDIA's product page, and the network from its MLPerf system.
description: Vera Rubin NVL72
device_pattern: '\bVR NVL72\b'
capability: 10.7
memory_gib: 279.8
memory_gb_s: 19200
peak_tflops: {fp32: 130, tf32: 2000, bf16: 4000, fp8: 17500, fp4: 35000}
gpus_per_node: 4
nvlink_domain: 72
nvlink_gb_s: 3000
network_gbit_s: 800
