"""The product's own runtime, over the shim in place of CuPy."""

from coltile.devices.cuda.cupy_runtime import CupyRuntime
from tests.support.shim import driver


class ShimRuntime(CupyRuntime):
    """By default blocks and grids are tiny: that is quick, and makes every striding loop go round."""

    def __init__(self, index: int = 0, *, block_threads: int = 3, max_blocks: int = 2) -> None:
        super().__init__(index, driver.xp)
        self.block_threads = block_threads
        self.max_blocks = max_blocks

    def address(self, array: object) -> int:
        return driver.address(array)
