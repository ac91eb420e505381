# The same widths and experts, with as many layers as fit one node of the named hardware.
kind: node
sizes:
  micro_batch_size: 1
