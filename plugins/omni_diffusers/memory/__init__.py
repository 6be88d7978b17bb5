"""Places the weights, and decides what to try when a job runs out of memory. This runs in a worker."""
