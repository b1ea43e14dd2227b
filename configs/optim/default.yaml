name: adamw # adamw | muon (on the blocks' matrices, with AdamW on the rest)
optimizer: null # any torch optimizer in place of AdamW: {_target_: torch.optim.NAdam, ...its arguments}
lr: 1.0e-3
embedding_lr: null # of the embedding and an untied head; null: lr
value_embedding_lr: null # null: as the embedding
vector_lr_factor: 1.0 # the norms' gains, the gates and other vectors train at this many times lr
sparse_tables: false # value embeddings train by RMSprop with one moment a row, and only the rows in use are updated
weight_decay: 0.1 # never on norms or other vectors
embedding_weight_decay: null # null: weight_decay
betas: [0.9, 0.95]
eps: 1.0e-8
momentum: 0.95 # Muon's
split_matrices: false # Muon takes q, k, v, gate and up each as a matrix of its own
normuon: false # Muon evens out its update over a matrix's neurons
cautious_decay: false # Muon decays only the weights that its update shrinks too

schedule: wsd # wsd (warmup, stable, linear decay) | cosine | {_target_: ...}
warmup: 0.1 # share of the run
warmup_steps: null # the warmup in steps, in place of that share
ignore_warmup_steps: false # +recipe=anneal sets it, since its command may repeat the run's warmup_steps
decay: 0.4 # share of the run; wsd only
min_lr_share: 0.0 # share of the rate that the decay ends at

grad_clip: 1.0 # largest gradient norm; null: no clipping
spike_factor: null # skip a step whose gradient norm exceeds this many times the usual one
max_skips_in_a_row: 50 # then the run ends with a message; null: never
