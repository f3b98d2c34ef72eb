"""The compact forms of codes: two to a byte, sparse, and bundled."""
