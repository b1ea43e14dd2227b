seed: 0
total_tokens: null
epochs: 3
run_dir: chat
cache_dir: cache
rank_timeout_minutes: 30
resume: null
init_from: speedrun
init_optimizer: false
allow_code_change: false
model:
  layers: 4
  width: 8
  heads: 2
  kv_heads: null
  tie_embeddings: true
  init_std: 0.2
  compile: false
  cuda_graph: auto
  activation_checkpointing: false
  fp8: false
  attention:
    backend: auto
    fp8: auto
    sdpa_backends: null
    softcap: 50.0
    alibi: true
    order: alibi_then_cap
    approx_tanh: true
    document_mask: true
    chunk_size: null
    window: null
    rope_theta: null
    value_residual: true
    key_shift: true
    value_embeddings:
    - null
    - bigram
    - null
    - token
    bigram_rows: 64
    output_gate: true
    score_mod: null
    dropout: 0.0
    kernel_options: null
  mlp:
    width: 8
    activation: situ_glu
    gate_cap: 4.0
    up_cap: 25.0
    backend: auto
  norm:
    eps: 1.0e-06
    backend: auto
data:
  path: chats.jsonl
  valid_path: null
  valid_fraction: 0.1
  drop_overlap: false
  text_field: text
  text_unit: file
  format: null
  encoding: null
  on_error: raise
  subset: null
  revision: null
  split: train
  valid_split: validation
  tokenizer: bytes
  vocab_size: null
  end_of_text: null
  packing: best_fit
  seq_len: 96
  global_batch_size: 4
  batch_size: 4
  num_workers: 0
loss:
  z_loss_coefficient: 0.0001
  backend: auto
  chunk_rows: 8192
  fp8: false
  sampled_softmax: 128
optim:
  name: adamw
  optimizer: null
  lr: 0.0003
  embedding_lr: null
  value_embedding_lr: 0.08
  weight_decay: 0.0
  embedding_weight_decay: null
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  momentum: 0.9
  split_matrices: true
  normuon: true
  cautious_decay: true
  schedule: wsd
  warmup: 0.03
  warmup_steps: null
  decay: 0.97
  min_lr_share: 0.0
  grad_clip: 1.0
  spike_factor: null
  max_skips_in_a_row: 50
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  max_steps: 12
  val_check_interval: 6
  validate_at_start: false
  limit_val_batches: null
  log_every_n_steps: 1
callbacks:
  throughput:
    _target_: callbacks.throughput.Throughput
  health:
    _target_: callbacks.health.Health
    every_n_steps: 500
  profiler:
    _target_: callbacks.profiler.Profiler
    first_step: null
    steps: 3
  local_metrics:
    _target_: callbacks.local_metrics.LocalMetrics
    plot: false
  progress:
    _target_: callbacks.progress.ProgressBar
  benchmarks:
    _target_: callbacks.benchmarks.Benchmarks
    tasks: []
    every_n_steps: 2000
    num_fewshot: null
    limit: null
  checkpoints:
    _target_: callbacks.checkpoints.Checkpoints
    every_n_steps: 1000
    every_n_minutes: 15
    keep_last: 3
    keep_best: false
    keep_every_n_steps: null
    background: auto
  samples:
    _target_: callbacks.samples.Samples
    prompts:
    - The
    every_n_steps: 1000
    max_new_tokens: 4
    temperature: 0.8
    top_k: 50
    top_p: null
    seed: 0
logger: {}
