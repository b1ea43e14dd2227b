# The 124M decoder. The vocabulary follows the tokenizer, padded to a multiple of 128.
layers: 12
width: 768
heads: 6
kv_heads: null # grouped queries: any divisor of heads; null: as many as heads
mixer: attention # attention, delta, {_target_: module.Class, ...its arguments}, or a list that repeats over the layers
dropout: 0.0 # on the output of each mixer and MLP, before the residual sum
tie_embeddings: true # the head is the embedding matrix
init_std: 0.02 # divided by sqrt(2 * layers) on the two output projections; narrow models want more
init_by_name: false # draw each layer's first weights from the seed and its place, so that variants start alike
compile: true # torch.compile, block by block
cuda_graph: auto # replay each micro-batch as one CUDA graph: true, false, or auto (see docs/performance.md)
activation_checkpointing: false # keep only each block's input, and compute the rest again
fp8: false # fp8 products in the MLPs and the head, and see attention.fp8

attention:
  backend: auto # auto (flex on CUDA, else reference), flex, triton, sdpa, inductor, reference
  fp8: auto # the projection to q, k and v in fp8: true, false, or auto (with model.fp8, where it can)
  sdpa_backends: null # ordered list of cudnn, flash, efficient, math; null: the first three on CUDA, else math
  softcap: 50.0 # score = softcap * tanh(score / softcap)
  alibi: true
  order: alibi_then_cap # or cap_then_alibi, as in FlashAttention
  approx_tanh: true # the softcap uses the GPU's tanh instruction
  document_mask: true # false: training attends across the documents of a row
  chunk_size: null # attend only within chunks of this many tokens
  window: null # attend only to the last this many tokens; a list repeats over the layers
  rope_theta: null # rotary embedding, with positions counted from each document's start; or a list
  rope_scaling: null # Llama 3's: {factor, low_freq_factor, high_freq_factor, original_max_position_embeddings}
  head_dim: null # channels of each head; null: width / heads
  qk_norm: false # an RMSNorm on each head's q and k, before RoPE
  qkv_bias: false # a bias on q, k and v
  value_residual: false # each layer mixes the first layer's values into its own
  key_shift: false # half of each key's channels come from the token before it
  value_embeddings: null # a table whose rows a layer adds to its values: token, bigram, or a list over the layers
  bigram_rows: 131072 # of each table of hashed bigrams
  output_gate: false # a learned factor on each head's output
  score_mod: null # your own nn.Module: {_target_: module.Class, ...its arguments}
  dropout: 0.0 # on the attention weights
  kernel_options: null # for Flex, in place of the built-in tiles

mlp:
  layer: dense # dense, experts, {_target_: module.Class, ...its arguments}, or a list that repeats over the layers
  width: 2048
  activation: situ_glu # situ_glu, relu2, gelu, or {_target_: module.Name, ...its arguments}
  gate_cap: 4.0
  up_cap: 25.0 # with both caps null, SiTU-GLU is SwiGLU
  backend: auto # auto (triton on CUDA, fused into the products on Hopper; else torch), triton (never fused), torch

norm:
  eps: 1.0e-6
  backend: auto # auto (fla on CUDA without compile, else torch), fla, torch

lora:
  rank: null # train low-rank adapters of this rank in place of the weights; +recipe=lora sets it
  alpha: 16.0 # the adapters count alpha / rank times
