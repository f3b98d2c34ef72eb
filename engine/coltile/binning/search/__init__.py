"""The kernels that find each value's bin."""
