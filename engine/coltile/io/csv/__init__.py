"""CSV files, converted once through DuckDB."""
