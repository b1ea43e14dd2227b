"""What model/generation.py is made of: sampling, one token's step, and the kernels that shorten that step."""
