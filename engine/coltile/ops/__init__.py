"""Functions over columns, each written once for both backends. Callers hold `backend.activate()`."""
