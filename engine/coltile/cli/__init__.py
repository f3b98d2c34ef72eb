"""The `coltile` command. The engine is imported only once a command runs, so that help comes at once."""

import io
import os
import signal
import sys
from collections.abc import Sequence

import typer

from coltile.cli.commands import app
from coltile.cli.messages import describe, one_line_messages, say

_INTERRUPTED = 128 + signal.SIGINT


def main(args: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = sys.argv[1:] if args is None else args
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Not every encoding has the bars of a histogram, or the letters of a user's names.
        sys.stdout.reconfigure(errors="replace")
    # A batch system ends a job with SIGTERM, which must clear temporary files as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with one_line_messages():
            status = app(args or ["--help"], prog_name="coltile", standalone_mode=False) or 0
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except typer.TyperException as error:
        # A lone path is taken for DEST, though DEST is what was forgotten.
        text = error.format_message()
        if "drift" not in args[:1]:
            text = text.replace("argument 'SOURCE'.", "argument: give SOURCE, and then DEST.")
        say("error", f"{text} (see --help)")
        status = error.exit_code
    except Exception as error:
        if os.environ.get("COLTILE_TRACEBACK"):
            raise
        say("error", describe(error))
        status = 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    if status == _INTERRUPTED:
        say("error", "interrupted")
    return status
