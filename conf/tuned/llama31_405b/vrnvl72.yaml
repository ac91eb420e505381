# Llama-3.1 405B on Vera Rubin NVL72.

bf16@256:
  from: gb300:bf16@256

fp8_mx@256:
  from: gb300:fp8_mx@256

nvfp4@256:
  from: gb300:nvfp4@256
