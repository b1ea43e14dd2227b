# @package _global_
# Learn from a frozen teacher's predictions too. The teacher must have this run's tokenizer. See docs/objectives.md.
#   python train.py experiment=small +recipe=distill teacher=RUN
loss:
  objective: distill
