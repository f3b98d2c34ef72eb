"""Files: where they are, Parquet sources, and the saved format."""
