# @package _global_
# Fine-tune a trained model on the answers in conversations. docs/finetune.md has the forms.
#   python train.py experiment=small +recipe=finetune init_from=RUN data.path=chats.jsonl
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
  global_batch_size: 8

loss:
  sampled_softmax: null

# Whatever an experiment has tuned for pretraining is set back.
optim:
  name: adamw
  lr: 3.0e-4
  embedding_lr: null
  value_embedding_lr: null
  weight_decay: 0.0
  embedding_weight_decay: null
  betas: [0.9, 0.95]
  momentum: 0.95
  split_matrices: false
  normuon: false
  cautious_decay: false
  schedule: wsd
  warmup: 0.03
  warmup_steps: null
  decay: 0.97

trainer:
  val_check_interval: auto
  validate_at_start: true
