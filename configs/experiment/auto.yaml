# @package _global_
# The best run for a text and a device: experiment=auto data.path=my_texts/. The rules in capstan/config/auto.py fill in
# each <auto>, and `python -m capstan prepare experiment=auto` shows how. Set any of these keys, and the others adapt.
defaults:
  - speedrun
  - override /data: default
  - _self_

total_tokens: <auto>
minutes_at_most: true
derived: [] # the keys that were chosen

model:
  layers: <auto>
  width: <auto>
  heads: <auto>
  init_std: <auto>
  dropout: <auto>
  compile: <auto>
  fp8: <auto>
  attention:
    backend: <auto>
    window: <auto>
    value_embeddings: <auto>
  mlp:
    width: <auto>

data:
  valid_fraction: <auto>
  tokenizer: bpe
  vocab_size: <auto>
  bpe_text: training
  seq_len: <auto>
  global_batch_size: <auto>
  batch_size: auto
  num_workers: <auto>

loss:
  sampled_softmax: <auto>

optim:
  lr: <auto>
  embedding_lr: <auto>
  value_embedding_lr: <auto>
  vector_lr_factor: <auto>
  cautious_decay: <auto>
  weight_decay: <auto>
  embedding_weight_decay: <auto>

trainer:
  accelerator: auto
  precision: <auto>
  average_weights: <auto>
