# Lightning's own arguments. Add others with a plus: +trainer.max_time=00:04:00:00
accelerator: auto # cpu | cuda | auto | mps (untried)
devices: 1 # on each node: a count, a list of GPU indices, or auto for all
num_nodes: 1
strategy: auto # auto (DDP when there are several ranks) | ddp | fsdp2 (sharded)
precision: 32-true # 32-true | bf16-mixed | 16-mixed (with loss scaling)

max_steps: null # null: follows from total_tokens
val_check_interval: 500 # steps; the last step is always validated; null: only that one
validate_at_start: false # also at step 0; this one is not Lightning's
limit_val_batches: null # 0: no validation
log_every_n_steps: 10
