# csv/version_0/metrics.csv in the run folder. Each resume begins the next version.
csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: null # null: the run folder
  name: csv
