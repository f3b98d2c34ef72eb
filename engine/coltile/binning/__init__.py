"""Values to codes: fitting bins, applying them, merging and recoding them, and counting codes."""
