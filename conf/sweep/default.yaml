# The figure that ranks a sweep's jobs, and that a sweeper plugin gets.
# Unset: tokens_per_s_per_gpu for plans and benchmarks, reward for GRPO, else val_loss or, without it, loss.
objective: null
wait: true # for Slurm's jobs to end; if not, running the sweep again shows how far they are
