# @package _global_
# Fine-tune a trained model on the answers in conversations. docs/finetune.md has the forms.
#   python train.py experiment=small +recipe=finetune init_from=RUN data.path=chats.jsonl
total_tokens: null
epochs: ${unless_set:${total_tokens},3}

model:
  attention:
    document_mask: true # experiment=llama pretrains without it

data:
  valid_fraction: 0.02
  packing: best_fit
  global_batch_size: 8

optim:
  name: adamw
  lr: 3.0e-4
  embedding_lr: null
  weight_decay: 0.0
  embedding_weight_decay: null
  betas: [0.9, 0.95]
  schedule: wsd
  warmup: 0.03
  decay: 0.97

trainer:
  val_check_interval: 100
