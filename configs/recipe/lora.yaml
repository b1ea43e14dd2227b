# @package _global_
# Fine-tune low-rank adapters, and leave the model's own weights as they are. docs/finetune.md has the measurements.
#   python train.py +recipe=lora init_from=HuggingFaceTB/SmolLM2-135M-Instruct data.path=chats.jsonl
defaults:
  - finetune
  - _self_

model:
  lora:
    rank: 8
    alpha: 16.0

optim:
  lr: 1.0e-3
  warmup_steps: ${unless_set:${.warmup},50}
