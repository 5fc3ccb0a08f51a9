"""The entry point of the `woq` program."""

import gc
import os
from typing import NoReturn


def main() -> NoReturn:
    # NumPy's BLAS threads would otherwise spin for a tenth of a second after its import, on cores that loading needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    gc.set_threshold(100_000)  # Garbage collection would otherwise take a third of the import time.
    from woqtool.cli import main as program

    program.main()


if __name__ == "__main__":
    main()
