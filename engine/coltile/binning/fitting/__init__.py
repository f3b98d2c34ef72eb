"""Find the edges and categories of columns, in one pass and in bounded memory."""
