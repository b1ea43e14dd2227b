z_loss_coefficient: 1.0e-4 # the weight of mean(logsumexp(logits)^2)
backend: auto # auto (triton on CUDA, fused into the product on Hopper; else torch), triton (never fused), torch
chunk_rows: 4096 # tokens whose logits exist at once
fp8: ${model.fp8} # fp8 products in the head, in training
sampled_softmax: null # train on this many classes of a larger vocabulary; validation takes all
