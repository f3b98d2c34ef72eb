"""Say in words how a job would run."""

from collections.abc import Sequence

from dask.utils import format_bytes

from coltile.plan.plan import Plan
from coltile.plan.sizing import Job, Resources

_LISTED_COLUMNS = 40


def explain(plan: Plan, resources: Resources, job: Job | None) -> str:
    """`job` is None for a plan whose size only a counting pass can tell."""
    rows = "known after a counting pass" if plan.rows is None else f"{plan.rows:,}"
    lines = {
        "source": plan.origin.describe(),
        "device": f"{resources.device}, {resources.threads} task{'s' * (resources.threads != 1)} at a time",
        "columns read": _listed(plan.narrow(plan.schema.names).origin.names),
        "rows": rows if plan.exact or plan.rows is None else f"{rows} before the steps that choose among them",
        "memory": f"{format_bytes(resources.budget)} for each task",
    }
    if job is None:
        lines["partitions"] = "sized, with the batch size and the projected peak, after that pass"
    else:
        lines["partitions"] = f"{len(job.partitions):,}, of at most {max(map(len, job.partitions)):,} rows"
        lines["column blocks"] = f"{len(job.blocks):,}"
        lines["batch size"] = f"{job.batch_rows:,} rows" + f" and a halo of {job.cost.halo:,}" * bool(job.cost.halo)
        lines["projected peak"] = (
            f"{format_bytes(job.peak_bytes)} ({job.peak_bytes:,} bytes) for each task of a save"
        )
        lines |= {f"  {name}": text for name, text in _shares(plan, job).items()}
    return "\n".join(f"{name + ':':<17}{text}" for name, text in lines.items())


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:_LISTED_COLUMNS])
    return shown + f" and {len(names) - _LISTED_COLUMNS:,} more" * (len(names) > _LISTED_COLUMNS) or "none"


def _shares(plan: Plan, job: Job) -> dict[str, str]:
    cost, gpu = job.cost, job.resources.device != "cpu"
    rows = min(job.batch_rows + cost.halo, max(plan.length, plan.origin.length, 1))
    decoding = cost.open_bytes + rows * cost.decode_row_bytes
    scratch = cost.table_bytes + rows * cost.temporary_row_bytes
    output = cost.output_bytes
    shares = {
        "decoding": (decoding, "host"),
        "live columns": (job.peak_bytes - decoding - scratch - output - cost.slack_bytes, "device"),
        "scratch": (scratch, "device"),
        "output": (output, "host and device"),
        "allocator": (cost.slack_bytes, "host"),
    }
    return {
        name: f"{format_bytes(size)} on the {place if gpu else 'host'}" for name, (size, place) in shares.items()
    }
