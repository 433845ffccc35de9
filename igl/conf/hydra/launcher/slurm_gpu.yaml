# One GPU a job. Set `partition` to the cluster's GPU partition.
defaults:
  - slurm
  - _self_

gpus_per_node: 1
cpus_per_task: 8
mem_gb: 64
timeout_min: 120
cells_per_job: 4
