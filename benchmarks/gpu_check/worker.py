"""Runs those cases of a stage that no other worker has taken. The arguments: FOLDER MODULE [ARGUMENT...].

The module has `cases(settings, *arguments)`, which gives a function for each case's name. That function fills in the
dictionary that it is given, so what it has learnt before an exception is kept.
"""

import importlib
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks.gpu_check.records import FAILED, PASSED, Record, Records
from benchmarks.gpu_check.settings import Settings

Cases = Mapping[str, Callable[[Record], None]]


def work(cases: Cases, records: Records) -> int:
    """Returns the exit status. Wrong results are an AssertionError, and the next case follows.

    Any other exception ends the work, because after most of CUDA's errors a process can no longer use the card.
    """
    records.plan(len(cases))
    for name, run in cases.items():
        if not records.claim(name):
            continue
        print(f"{name}: started", flush=True)
        details: Record = {}
        start = time.monotonic()
        try:
            run(details)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            records.write(name, FAILED, message=f"{type(error).__name__}: {error}", **details)
            if not isinstance(error, AssertionError):
                return 1
        else:
            records.write(name, PASSED, seconds=time.monotonic() - start, **details)
    return 0


def main(folder: str, module: str, *arguments: str) -> int:
    settings = Settings.from_environment()
    cases = importlib.import_module(module).cases(settings, *arguments)
    return work({name: run for name, run in cases.items() if settings.wants(name)}, Records(Path(folder)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
