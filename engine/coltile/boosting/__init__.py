"""The built-in trainer: gradient-boosted trees on codes, by LightGBM's rules. No Dask here.

Read it from the top: `rounds` turns gradients into trees, `grower` grows one tree from histograms, and `splits`
finds a node's best split. All that they learn of the rows they ask of a `shard`, which holds them as `blocks`
and runs the kernels of `cpu` or `cuda` on each. Every answer is a sum of integers or fractions, and
so is the same however the rows are ordered and shared out.
"""
