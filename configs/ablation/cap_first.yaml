# @package _global_
# FlashAttention's order: the cap, then ALiBi.
model:
  attention:
    order: cap_then_alibi
