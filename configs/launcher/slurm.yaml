# @package _global_
# Run a sweep's jobs as a SLURM array, one node each. Needs the `submitit` extra:
#   python train.py -m +launcher=slurm hydra.launcher.partition=gpu experiment=small optim.lr=1e-3,2e-3
defaults:
  - override /hydra/launcher: submitit_slurm

resume: auto # a requeued job goes on from its checkpoint

hydra:
  mode: MULTIRUN
  launcher:
    nodes: 1
    tasks_per_node: 1 # the job starts its own ranks
    gpus_per_node: ${trainer.devices}
    cpus_per_task: 8
    mem_gb: 64
    timeout_min: 1440
    max_num_timeout: 10 # requeues after running out of time
