"""The whole build on a GPU, beside the same build on the CPU."""

import shutil
import sys

import coltile as ct
from benchmarks.harness import DATA, best_of, synthetic_folder


def build(device):
    destination = DATA / f"built-{device}.coltile"
    shutil.rmtree(destination, ignore_errors=True)
    ds = ct.read_parquet(synthetic_folder(), device=device)
    return ds.bin(ds.fit_bins()).save(destination)


def main():
    try:
        on_gpu = build("cuda")
    except ct.ColtileError as error:
        sys.exit(str(error))
    import cupy

    assert on_gpu.to_arrow().equals(build("cpu").to_arrow())
    gpu, cpu = best_of([lambda: build("cuda"), lambda: build("cpu")], 3)
    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"Build of 8M x 32 float32: {gpu:.2f} s on the {card}, {cpu:.2f} s on the CPU ({cpu / gpu:.2f}x)")


if __name__ == "__main__":
    main()
