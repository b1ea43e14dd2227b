# @package _global_
# Attention scores without their cap.
model:
  attention:
    softcap: null
