"""Plans: sources, steps and sinks, what they cost, and the loop that runs one partition. No Dask here."""
