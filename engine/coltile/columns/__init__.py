"""One array on one device: columns, matrices, their compact forms, and their ways in and out."""
