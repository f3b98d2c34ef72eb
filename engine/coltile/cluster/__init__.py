"""Running jobs on Dask: task graphs, budgets from the workers, and the hooks for spilling."""
