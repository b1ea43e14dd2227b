# FineWeb-Edu (Hugging Face, ODC-By 1.0) on GPT-2's tokens, streamed only as far as the run needs.
defaults:
  - default
  - _self_

path: HuggingFaceFW/fineweb-edu:sample-100BT
tokenizer: openai-community/gpt2
seq_len: 2048
global_batch_size: 256
batch_size: 16
num_workers: 1
