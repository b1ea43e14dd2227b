# No logger. The run folder still gets all the metrics.
