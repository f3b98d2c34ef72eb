"""The jobs. Each has its sink, what that costs, and how its results are finished. No Dask here."""
