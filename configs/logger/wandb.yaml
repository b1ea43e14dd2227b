_target_: callbacks.weights_and_biases.WeightsAndBiases
project: null # null: WANDB_PROJECT, or capstan
entity: null
name: null # null: WANDB_NAME, or the run folder's name; a sweep names its jobs by their overrides
group: null # a sweep's jobs share one
tags: []
mode: null # online | offline | disabled; null: W&B's own setting, and offline without a login
timeout: 60 # seconds to wait for the server: at the start, before logging offline, and at the end
