# A single run makes its own folder, on rank 0 alone, so Hydra writes nothing for it.
run:
  dir: .
output_subdir: null
job_logging:
  root:
    level: WARNING
    handlers: [console]
  handlers:
    console:
      stream: ext://sys.stderr
    file:
      delay: true

# The jobs of a sweep run in the folders 0, 1, 2... of run_dir.
sweep:
  dir: ${first_set:${run_dir},outputs/sweep_${now:%Y-%m-%d_%H-%M-%S_%f}}
  subdir: ${hydra.job.num}

help:
  app_name: Capstan
  header: |
    Pretrain a small decoder language model.

      python train.py                                      tiny, on a CPU
      python train.py experiment=small data.path=my.jsonl  124M, on a GPU
      python train.py -m optim.lr=1e-3,2e-3                a sweep
  footer: ""
