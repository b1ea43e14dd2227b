# @package _global_
# The model as it is, which the others are compared with.
