# Lightning's own arguments. Add others with a plus: +trainer.max_time=00:04:00:00
accelerator: auto # cpu | cuda | auto | mps (untried)
devices: 1 # on each node: a count, a list of GPU indices, or auto for all
num_nodes: 1
strategy: auto # auto (DDP when there are several ranks) | ddp | fsdp2 (sharded)
precision: 32-true # 32-true | bf16-mixed | 16-mixed (with loss scaling)

max_steps: null # null: follows from total_tokens
val_check_interval: auto # steps, and the last one; auto: 500, or fewer in a short run; null: only the last
limit_val_batches: null # 0: no validation
log_every_n_steps: 10

# These are not Lightning's.
validate_at_start: false # also at step 0
average_weights: false # true: validate and save a running average; if_better: end with it if it validates better
average_span: 0.1 # the average spans about this share of the steps so far
