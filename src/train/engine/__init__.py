"""One rank of a job, on Megatron-Core."""
