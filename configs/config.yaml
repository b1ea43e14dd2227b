defaults:
  - _self_
  - model: default
  - data: default
  - loss: default
  - optim: default
  - trainer: default
  - callbacks: default
  - logger: wandb
  - hydra: default
  - experiment: tiny

seed: 0
total_tokens: null # the run's length, unless epochs or trainer.max_steps is set
epochs: null # the run's length in passes over the training data, unless trainer.max_steps is set
minutes: null # the run's length in minutes of training, in place of total_tokens and epochs
minutes_at_most: false # true: total_tokens or epochs hold, and minutes only shortens a run that would take longer

run_dir: null # null: a new folder under outputs/, or the folder that `resume` names
cache_dir: null # token stores; null: the user's cache folder
rank_timeout_minutes: 30 # how long a rank waits for the others, also while they prepare data or save

resume: null # a run folder or a checkpoint; auto: continue run_dir if it has a checkpoint
init_from: null # a run folder, a checkpoint, or a Llama's Hub name or folder, whose weights begin a new run
best: false # resume or init_from takes that run's best.ckpt, not its newest checkpoint
init_optimizer: false # with init_from: take its optimizer state too
teacher: null # with +recipe=distill: the run folder, checkpoint or published model to learn from
allow_code_change: false # open that checkpoint although the model's code now computes something else
trust: [] # modules whose classes a checkpoint may name; importing one runs its code
