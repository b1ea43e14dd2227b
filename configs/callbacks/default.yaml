# Switch one off with callbacks.NAME=null. Any Lightning callback can be added under a new name.
throughput:
  _target_: callbacks.throughput.Throughput

health:
  _target_: callbacks.health.Health
  every_n_steps: 500

profiler:
  _target_: callbacks.profiler.Profiler
  first_step: null # null: no trace
  steps: 3

local_metrics:
  _target_: callbacks.local_metrics.LocalMetrics
  plot: true

progress:
  _target_: callbacks.progress.ProgressBar

benchmarks:
  _target_: callbacks.benchmarks.Benchmarks
  tasks: [] # of lm-evaluation-harness, as for `capstan eval`: [hellaswag, my_task.yaml]
  every_n_steps: 2000 # and at the last step; null: only there
  num_fewshot: null # null: each task's own
  limit: null # questions of each task; null: all

forgetting:
  _target_: callbacks.forgetting.Forgetting # with init_from: how much the loss on general text has risen

checkpoints:
  _target_: callbacks.checkpoints.Checkpoints
  every_n_steps: 1000
  every_n_minutes: 15
  keep_last: 3
  keep_best: true
  keep_every_n_steps: null
  background: auto # write while training goes on: true, false, or auto (on a GPU, up to 4 GB)

# After the checkpoint, so that a failure here cannot cost the last step.
samples:
  _target_: callbacks.samples.Samples
  prompts: auto # "The", or in a run on conversations, some held-out ones; or a list, with ${ written as \${
  every_n_steps: 1000 # and at the last step; null: only there
  max_new_tokens: 64
  temperature: 0.8
  top_k: 50
  top_p: null
  seed: 0
