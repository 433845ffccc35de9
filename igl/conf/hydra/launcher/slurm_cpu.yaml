# For models up to about 1B parameters. Set `partition` if the cluster's default is not the CPU one.
defaults:
  - slurm
  - _self_

cpus_per_task: 8
mem_gb: 24
timeout_min: 240
