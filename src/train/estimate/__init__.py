"""Parameters, FLOPs, memory and speed, from the job alone."""
