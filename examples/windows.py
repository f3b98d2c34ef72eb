"""Trailing windows over a year of hourly weather. They reach across partitions, however the rows are cut."""

import numpy as np
import pyarrow.compute as pc
from flights import weather

import coltile as ct

# A window counts rows, so they must be one series in time order.
hours = weather().filter(pc.field("origin") == "JFK").sort_by("time_hour")
temp = ct.col("temp")
ds = ct.from_arrow(hours, partition_rows=500).with_columns(
    day_mean=temp.rolling(24).mean(),
    day_range=temp.rolling(24).max() - temp.rolling(24).min(),
    week_mean_at_this_hour=temp.rolling(7, dilation=24).mean(),
    change=temp - temp.shift(1),
)

table = ds.to_arrow()
warmest = table.sort_by([("day_mean", "descending")]).to_pylist()[0]
print(f"warmest 24 hours: {warmest['day_mean']:.1f} F, up to {warmest['time_hour']:%Y-%m-%d %H:%M} UTC")

expected = np.convolve(hours["temp"].to_numpy(), np.ones(24) / 24, "valid")
print("agrees with NumPy:", np.allclose(table["day_mean"].to_numpy()[23:], expected))

# Window columns are binned like any other.
print(ds.bin(ds.fit_bins(["day_mean", "day_range", "week_mean_at_this_hour", "change"], max_bins=15)).histogram())
