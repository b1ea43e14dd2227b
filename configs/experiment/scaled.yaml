# @package _global_
# `speedrun` at any size: experiment=scaled depth=12. The rules are in capstan/config/scaled.py. Override any key below, and
# those that depend on it follow.
defaults:
  - speedrun
  - _self_

depth: 8
tokens_per_parameter: 16 # of the blocks' matrices. At depth 12 that is nanochat's budget, 1.4B tokens
derived: ${scaled:derived} # the keys that kept their rule

model:
  layers: ${scaled:model.layers}
  width: ${scaled:model.width}
  heads: ${scaled:model.heads}
  init_std: ${scaled:model.init_std}
  attention:
    value_embeddings: ${scaled:model.attention.value_embeddings}
  mlp:
    width: ${scaled:model.mlp.width}

total_tokens: ${scaled:total_tokens}

data:
  global_batch_size: ${scaled:data.global_batch_size}
  batch_size: auto

optim:
  lr: ${scaled:optim.lr}
  embedding_lr: ${scaled:optim.embedding_lr}
  value_embedding_lr: ${scaled:optim.value_embedding_lr}
  weight_decay: ${scaled:optim.weight_decay}
