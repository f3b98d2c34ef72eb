"""Named columns: batches, the ColumnStore and expressions."""
