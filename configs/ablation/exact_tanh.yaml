# @package _global_
# The cap without the GPU's approximate tanh.
model:
  attention:
    approx_tanh: false
