# Submit the job with sbatch. local.yaml describes the keys.
defaults: [local, _self_]
kind: slurm
