"""CSV files. pyarrow cuts them into text, one pass chooses each column's type, and a second converts."""
