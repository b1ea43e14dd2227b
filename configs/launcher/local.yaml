# @package _global_
# Run a sweep's jobs all at once on this machine, through submitit. Needs the `submitit` extra.
# They see no GPU unless hydra.launcher.gpus_per_node is set, and then all see the same ones.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 1440
