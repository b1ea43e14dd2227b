# @package _global_
# Run a sweep's jobs all at once on this machine, through submitit. Needs the `submitit` extra.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 1440
