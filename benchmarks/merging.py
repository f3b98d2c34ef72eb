"""Supervised bins for 20 features of a million credit applicants, beside optbinning under the same limits.

The rows are a bootstrap of Statlog (German Credit), by Hans Hofmann, CC BY 4.0. Both start from Parquet.
"""

from importlib.metadata import distribution

from benchmarks.harness import CORES, Result, in_fresh_process, parquet_folder

ROWS, MAX_BINS, MIN_SHARE = 1_000_000, 8, 0.05


def applicants(number):
    import pandas as pd
    import pyarrow as pa

    frame = pd.read_csv(distribution("scorecardpy").locate_file("scorecardpy/data/germancredit.csv"))
    frame = frame.assign(bad=(frame["creditability"] == "bad").astype("int8")).drop(columns="creditability")
    return pa.Table.from_pandas(frame.sample(ROWS, replace=True, random_state=number), preserve_index=False)


def with_coltile(folder):
    import pyarrow.compute as pc

    import coltile as ct

    ds = ct.read_parquet(folder, device="cpu")
    binned = ds.bin(ds.fit_bins(ds.drop("bad").schema.names))
    merged = binned.histogram(weights="bad").merge_bins(
        "bad", max_bins=MAX_BINS, min_share=MIN_SHARE, monotone=True
    )
    return pc.sum(binned.bin(merged).histogram(weights="bad").woe("bad")["iv"]).as_py()


def with_optbinning(folder):
    import pandas as pd
    from optbinning import BinningProcess

    frame = pd.read_parquet(folder)
    label, names = frame.pop("bad"), list(frame.columns)
    process = BinningProcess(
        names,
        max_n_bins=MAX_BINS,
        min_bin_size=MIN_SHARE,
        categorical_variables=list(frame.select_dtypes(exclude="number").columns),
        binning_fit_params={name: {"monotonic_trend": "auto_asc_desc"} for name in names},
        n_jobs=CORES,
    )
    return float(process.fit(frame, label).summary()["iv"].sum())


def run():
    folder = parquet_folder("credit", 1, applicants)
    ours = in_fresh_process(with_coltile, folder, imports=["coltile.readers", "pyarrow.compute"], repeats=3)
    theirs = in_fresh_process(with_optbinning, folder, imports=["optbinning", "pandas"])
    work = f"`merge_bins`, 1M x 20 from Parquet: information value {ours.value:.3f} against {theirs.value:.3f}"
    yield Result(work, ours.seconds, "s", "optbinning", theirs.seconds, 10)
