"""Every CPU kernel in plain Numba. Read these first: a form in `simd` gives the same answer sooner."""
