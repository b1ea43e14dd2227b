# @package _global_
# Fine-tune a trained model on the answers in conversations. docs/finetune.md has the measurements.
#   python train.py +recipe=finetune init_from=HuggingFaceTB/SmolLM2-135M-Instruct data.path=chats.jsonl
total_tokens: null
epochs: ${unless_set:${total_tokens},3}

model:
  fp8: false
  attention:
    document_mask: true # experiment=llama pretrains without it

data:
  prefer_conversations: true
  valid_fraction: 0.02
  packing: best_fit
  global_batch_size: ${at_most:8} # fewer where there is little data

loss:
  sampled_softmax: null

optim:
  name: adamw
  lr: 5.0e-5
  weight_decay: 0.0
  betas: [0.9, 0.95]
  schedule: wsd
  # In steps, so that a run on a few conversations never comes to the full rate, which would ruin the model.
  warmup_steps: ${unless_set:${.warmup},100}
  warmup: null
  decay: 0.97
  # Set back what an experiment may have tuned for pretraining.
  embedding_lr: null
  value_embedding_lr: null
  vector_lr_factor: 1.0
  embedding_weight_decay: null
  sparse_tables: false
  momentum: 0.95
  split_matrices: false
  normuon: false
  cautious_decay: false

trainer:
  val_check_interval: auto
  validate_at_start: true
