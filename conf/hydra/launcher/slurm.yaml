# Needs the slurm extra. Set partition, account and the like as hydra.launcher.partition=
defaults:
  - submitit_slurm

name: calib
nodes: ${trainer.num_nodes}
gpus_per_node: ${trainer.devices}  # null for a cluster with no GPU.
tasks_per_node: 1                  # It starts a process for each device.
cpus_per_task: 8
timeout_min: 720
max_num_timeout: 20  # A job that runs out of time is queued again, up to this often.
stderr_to_stdout: true
additional_parameters:
  requeue: true      # So is one that is pre-empted.
