"""The ColumnStore, and tables as they come in and as they leave."""
