"""Read Parquet page by page, so that fitting and binning need not make rows."""
