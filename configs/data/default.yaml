# The built-in corpus, on bytes. docs/data.md has examples.

# A file, folder, glob, archive or Hub dataset (owner/name or owner/name:subset). null: the built-in corpus.
# A list is a mixture: [{path: a.jsonl, weight: 3}, {path: b/, weight: 1}].
path: null
valid_path: null  # null: the files of `path` that are named for validation, or else documents held out by their hash
valid_fraction: 0.01  # the share held out, up to about 5M tokens
drop_overlap: false  # leave out of training the texts that are also in the validation files

text_field: text  # the field or column that holds the text; dots lead into nested fields
prefer_conversations: false  # in a row that holds both, take the conversation and not `text`; warn if there is none
text_unit: file  # a document of a text or Markdown file: file, paragraph or line
format: null  # jsonl, json, csv, tsv, text, parquet, arrow or bin. null: by extension
encoding: null  # null: UTF-8, or UTF-16 where the file shows it
on_error: raise  # at a bad row: raise, or skip and count it

subset: null  # of a Hub dataset
revision: null  # of a Hub dataset. null: the newest when it is first prepared
split: train  # of `path`: a Hub dataset, a `save_to_disk` folder or files named for splits. null: every file
valid_split: validation  # the same for `valid_path`

tokenizer: bytes  # bytes, a tokenizer.json, a Hub model's name, or bpe to train one on `path`
vocab_size: null  # for bpe
bpe_text: all  # what bpe learns from: all of `path`, or training to leave out what is held out
end_of_text: null  # the token that ends a document. null: the tokenizer's own

packing: concat  # concat or best_fit
seq_len: 128  # tokens a sequence
global_batch_size: 8  # sequences per optimizer step, over all devices
batch_size: 8  # the most sequences per device per micro-batch; auto: the most that fit
num_workers: 0  # loader processes per device
