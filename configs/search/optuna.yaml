# @package _global_
# Search for the lowest validation loss. Needs the `optuna` extra:
#   python train.py -m +search=optuna 'optim.lr=tag(log,interval(1e-4,1e-2))' hydra.sweeper.n_trials=20
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 20
    n_jobs: 1 # trials proposed at a time; raise it under a parallel launcher
    max_failure_rate: 1.0 # a trial that fails does not end the search
