# @package _global_
# `small` with ALiBi slopes that train: the worked example of a score mod of your own.
defaults:
  - small
  - _self_

model:
  attention:
    alibi: false
    score_mod:
      _target_: model.attention.score_mods.LearnedAlibi
