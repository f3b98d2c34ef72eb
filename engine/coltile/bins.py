"""Where pickles of the first release look for bins."""

from coltile.types.bins import Bins, FeatureBins

__all__ = ["Bins", "FeatureBins"]
