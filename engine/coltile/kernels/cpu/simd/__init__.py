"""Faster forms of the kernels in `plain`, written for vector units and caches. coltile works without them."""
