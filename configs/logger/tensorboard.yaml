# Event files in tensorboard/ in the run folder. Needs the `tensorboard` extra.
tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: null # null: the run folder
  name: tensorboard
  version: "" # one folder, so that a resume continues the curves
  default_hp_metric: false
