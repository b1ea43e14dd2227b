z_loss_coefficient: 1.0e-4 # the weight of mean(logsumexp(logits)^2)
backend: auto # auto (triton on CUDA, fused into the product on Hopper; else torch), triton (never fused), torch
chunk_rows: 4096 # tokens whose logits exist at once
fp8: ${model.fp8} # fp8 products in the head, in training
sampled_softmax: null # train on this many classes of a larger vocabulary; validation takes all
objective: next_token # next_token, distill, or {_target_: module.Class, ...its arguments}
distill:
  weight: 0.5 # of KL(teacher || student); the cross-entropy has the rest
  temperature: 1.0 # divides both models' logits in the KL
