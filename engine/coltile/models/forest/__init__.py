"""One forest over codes for the models of all trainers, and its scoring. It imports no trainer's library."""
