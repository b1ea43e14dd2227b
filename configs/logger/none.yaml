# No W&B. The run folder still gets all the metrics.
