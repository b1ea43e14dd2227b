# Only the clock, so that summary.json still says how fast the run was. Nothing is saved.
throughput:
  _target_: callbacks.throughput.Throughput
