"""The booster that a Model gives out."""

import re
from typing import Any

from coltile.interop.xgboost.matrix import xgb


class RawBooster(xgb.Booster):  # type: ignore[misc]
    """XGBoost dumps an infinite threshold as `inf`, which no JSON parser takes, and ONNX export reads that dump."""

    def get_dump(self, fmap: Any = "", with_stats: bool = False, dump_format: str = "text") -> list[str]:
        trees: list[str] = super().get_dump(fmap, with_stats, dump_format)
        return [re.sub(r'(?<="split_condition": )(-?)inf\b', r"\1Infinity", tree) for tree in trees]

    def __deepcopy__(self, memo: object) -> "RawBooster":
        return RawBooster(model_file=self)

    def __reduce__(self) -> tuple[Any, ...]:
        # It must load where coltile is not installed.
        return xgb.Booster, (), self.__getstate__()
