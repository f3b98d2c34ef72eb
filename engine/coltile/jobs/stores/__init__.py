"""The jobs that write and change a store."""
