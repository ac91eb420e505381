# Start the workers on this machine, or join the torchrun that started this command.
kind: local
restarts: 0 # how often a failed run starts again from its last checkpoint

# The rest is for launcher=slurm.
account: null
partition: null
time: null # as sbatch takes it: minutes, or '4:00:00' with its quotes
save_minutes: null # so long before the limit, the job saves and requeues: 5, or a quarter of a short limit
image: null # a container image, for Pyxis
mounts: [] # each as SOURCE:TARGET. The run's folder and the working directory are always mounted.
python: null # the one that submits, or `python` inside an image
directives: {} # more options for sbatch, such as {qos: high}. A null removes one of ours.
dry_run: false # write the batch script, and submit nothing
