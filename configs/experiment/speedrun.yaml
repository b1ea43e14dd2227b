# @package _global_
# The soonest way to a loss that we have measured, on 95M tokens. docs/results.md has what each switch is worth.
# For another size or budget, use experiment=scaled.
defaults:
  - small
  - _self_

total_tokens: 95_436_800

model:
  layers: 8 # on so few tokens, half of small's matrices reach a loss sooner
  width: 640
  heads: 5 # of 128 channels, which learn more than heads of 64
  init_std: 0.02
  fp8: true
  attention:
    backend: triton
    window: [512, null] # saves more time than it costs in loss; more or shorter windows do not
    value_residual: true
    key_shift: true
    value_embeddings: [null, bigram, null, token]
    bigram_rows: 262144 # more learn more of the corpus itself, but not of other text, and make each save slower
    output_gate: true
  mlp:
    width: 1792

data:
  global_batch_size: 20 # learns as much from a token as 16 do, with fewer of the optimizer's steps to pay for
  batch_size: 20

loss:
  sampled_softmax: 12288
  chunk_rows: 10240 # a quarter of a step

optim:
  name: muon
  split_matrices: true # these three together also hold the attention scores well under the cap
  normuon: true
  cautious_decay: true
  sparse_tables: true
  lr: 1.84e-3
  embedding_lr: 4.32e-3 # the head shares these weights, and suffers from a much higher rate
  value_embedding_lr: 0.0864
  vector_lr_factor: 3.0
  weight_decay: 0.69 # twice the usual, since cautious decay spares about half of the weights
  embedding_weight_decay: 0.0
  betas: [0.8, 0.99] # these suit a short run better than the usual [0.9, 0.95]
  momentum: 0.9
  warmup: 0.05
  decay: 0.6
