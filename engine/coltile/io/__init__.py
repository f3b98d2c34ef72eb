"""Files and streams: where they are, Parquet, CSV, Delta, Arrow, and the saved format."""
