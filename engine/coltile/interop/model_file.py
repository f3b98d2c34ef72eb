"""Where pickles of the first release look for the contents of a Model."""

from coltile.training.model_file import Trained

__all__ = ["Trained"]
