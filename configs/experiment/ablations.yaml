# @package _global_
# A sweep over configs/ablation/, at a normal and at a destabilising rate, with two seeds: 32 runs of a 5M model.
# Name fewer to run fewer: python train.py -m experiment=ablations +ablation=full,swiglu optim.lr=3e-3
defaults:
  - small
  - _self_

total_tokens: 10_000_000

model:
  layers: 4
  width: 256
  heads: 4
  init_std: 0.04
  attention:
    backend: triton
  mlp:
    width: 704

data:
  tokenizer: bpe # with GPT-2's vocabulary, the head would be most of the model
  vocab_size: 8192
  seq_len: 1024
  global_batch_size: 16

optim:
  lr: 3.0e-3

hydra:
  sweeper:
    params:
      +ablation: glob(*)
      optim.lr: 3e-3,5e-2
      seed: 0,1
