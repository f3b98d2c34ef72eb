"""Plans: sources and steps, what they cost, how they are sized, and the partitions that read them. No Dask here."""
