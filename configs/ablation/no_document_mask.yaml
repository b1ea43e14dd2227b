# @package _global_
# Training attends across the documents of a row.
model:
  attention:
    document_mask: false
