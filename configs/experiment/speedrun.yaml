# @package _global_
# The soonest way to a loss that we have measured, on 98M tokens. docs/results.md has what each switch is worth.
# The remarks below are from shorter runs. For another size or budget, use experiment=scaled.
defaults:
  - small
  - _self_

total_tokens: 98_304_000

model:
  layers: 8 # on so few tokens, half of small's matrices reach a loss sooner
  width: 640
  heads: 5 # heads of 64 channels learned less than these of 128
  init_std: 0.02 # 0.01 and 0.035 were worse; output projections that start at 0 tied
  fp8: true
  attention:
    backend: triton
    value_residual: true # this and the key shift gained 0.04 and 0.025 bits per byte on 7M tokens
    key_shift: true # a learned share in place of its fixed half gained nothing
    value_embeddings: [null, bigram, null, token]
    output_gate: true
  mlp:
    width: 1792

data:
  global_batch_size: 16

loss:
  sampled_softmax: 12288
  chunk_rows: 8192

optim:
  name: muon
  split_matrices: true # these three together also hold the attention scores well under the cap
  normuon: true
  cautious_decay: true
  lr: 1.7e-3 # at width 512, 4e-3 was worse than 2.4e-3
  embedding_lr: 4.0e-3 # 3e-3 and 6e-3 tied; 1.5e-2 was far worse, and so was an untied head
  value_embedding_lr: 0.08 # 0.12 was a little better than 0.04
  weight_decay: 0.6 # twice the usual, since cautious decay spares about half of the weights
  embedding_weight_decay: 0.0
  betas: [0.8, 0.99] # better than [0.9, 0.95] on short runs
  momentum: 0.9 # 0.8 tied, and 0.95 was worse
  warmup: 0.05
  decay: 0.6 # 0.4 tied, and 0.9 was worse
