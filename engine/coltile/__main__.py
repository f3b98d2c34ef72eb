"""`python -m coltile` is the `coltile` command."""

import sys

from coltile.cli import main

if __name__ == "__main__":
    sys.exit(main())
