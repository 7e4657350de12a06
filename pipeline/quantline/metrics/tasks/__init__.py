"""One module for each task, whose `make_metric` returns that task's `TaskMetric`."""
