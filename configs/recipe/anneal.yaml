# @package _global_
# Decay a mid-run checkpoint to a rate of 0 on other data. Keep the experiment and optim.lr of its run:
#   python train.py experiment=small +recipe=anneal init_from=CHECKPOINT data.path=best.jsonl total_tokens=2e8
init_optimizer: true

optim:
  schedule: wsd
  warmup: 0.0
  ignore_warmup_steps: true
  decay: 1.0
