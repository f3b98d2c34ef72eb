"""Let XGBoost's CPU code stand in for its CUDA code: it reads the shim's arrays where they lie."""

import sys
from contextlib import ExitStack
from unittest import mock

from tests.support.shim.arrays import DeviceArray, launch
from tests.support.shim.card import card


def _read(arguments):
    """As on a GPU, the arrays must be on the card all together, and ready for the stream that they name."""
    arrays = {name: value for name, value in arguments.items() if hasattr(value, "dtype")}
    on_card = {name: array for name, array in arrays.items() if isinstance(array, DeviceArray)}
    assert len(on_card) in (0, len(arrays)), "XGBoost was given arrays of the host and of the card together"
    assert all(array.__cuda_array_interface__ for array in on_card.values())
    return arguments | {name: array.host for name, array in on_card.items()}


def xgboost_on_the_shim():
    """Patches XGBoost if it has been imported."""
    patches = ExitStack()
    if (xgb := sys.modules.get("xgboost")) is None:
        return patches
    start, set_param, predict = xgb.DataIter.__init__, xgb.Booster.set_param, xgb.Booster.inplace_predict
    external = xgb.ExtMemQuantileDMatrix.__init__
    build = xgb.build_info() | {"USE_CUDA": True}

    def start_iterator(self, *args, **options):
        start(self, *args, **options | {"on_host": False})
        feed = self.next
        self.next = lambda input_data: feed(lambda **arguments: input_data(**_read(arguments)))

    def start_external(self, data, *, cache_host_ratio=None, **options):
        # A matrix with a `ref` passes for a validation set, which stays on the host.
        by_default = float(options.get("ref") is not None)
        card.host_ratios.append(by_default if cache_host_ratio is None else cache_host_ratio)
        external(self, data, **options)

    def set_on_cpu(self, params, value=None):
        pairs = [(params, value)] if isinstance(params, str) else getattr(params, "items", lambda: params)()
        set_param(self, [(name, "cpu" if name == "device" else given) for name, given in pairs or ()])

    def predict_in_place(self, data, **options):
        scores = predict(self, **_read({"data": data, **options}))
        return launch("xgboost", lambda _: scores, [data]) if isinstance(data, DeviceArray) else scores

    patches.enter_context(mock.patch.object(xgb, "build_info", lambda: build))
    patches.enter_context(mock.patch.object(xgb.DataIter, "__init__", start_iterator))
    patches.enter_context(mock.patch.object(xgb.ExtMemQuantileDMatrix, "__init__", start_external))
    patches.enter_context(mock.patch.multiple(xgb.Booster, set_param=set_on_cpu, inplace_predict=predict_in_place))
    return patches
