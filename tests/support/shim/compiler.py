"""Compile the thread team and each kernel into shared libraries, kept on disk by the hash of their source."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

_HERE = Path(__file__).parent
_CACHE = _HERE.parents[1] / ".pytest_cache" / "d" / "shim"
_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-Wall", "-Wno-unknown-pragmas")
# A misaligned access faults on a GPU but not on most hosts. These end the process with a Python traceback.
_KERNEL_FLAGS = (
    "-fno-strict-aliasing",
    "-fsanitize=alignment,bounds,integer-divide-by-zero,null,shift,signed-integer-overflow",
    "-fsanitize-undefined-trap-on-error",
)
_building = threading.Lock()


@cache
def find_compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "g++"))


@cache
def load(code: str, name: str) -> ctypes.CDLL:
    """The library of one kernel. It exports `shim_signature` and `shim_launch`."""
    with _building:
        header = (_HERE / "device.h").read_text()
        team = _build(header + (_HERE / "team.cpp").read_text())
        source = f"{header}\n{code}\nSHIM_EXPORT({name})\n"
        library = ctypes.CDLL(str(_build(source, *_KERNEL_FLAGS, str(team))))
    library.shim_signature.restype = library.shim_launch.restype = ctypes.c_char_p
    library.shim_launch.argtypes = (ctypes.c_uint, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p)
    return library


def _build(source: str, *options: str) -> Path:
    command = [str(find_compiler()), *_FLAGS, "-x", "c++", "-", "-x", "none", *options]
    path = _CACHE / f"{hashlib.sha256(repr((command, source)).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        # Renamed into place, as other test runs may be building or loading the same library.
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            built = Path(folder) / path.name
            done = subprocess.run([*command, "-o", built], input=source, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"the shim failed to compile:\n{done.stderr}")
            built.replace(path)
    return path
