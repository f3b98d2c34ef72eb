"""The jobs that fit bins, extend them, and count their codes."""
