"""A pytest plugin: with `--records FOLDER`, each test's outcome is written down as soon as it is known."""

from pathlib import Path

import pytest

from benchmarks.gpu_check.records import FAILED, Records


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--records", type=Path, help="the folder for a JSON file for each test")


def pytest_configure(config: pytest.Config) -> None:
    # Under xdist, the workers collect, and the main process hears every report, also that of a worker's crash.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Recorder(Records(config.getoption("records"))))


def pytest_collection_finish(session: pytest.Session) -> None:
    Records(session.config.getoption("records")).plan(len(session.items))


class _Recorder:
    def __init__(self, records: Records) -> None:
        self.records = records

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write_failure(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.records.claim(nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._write_failure(report)
        elif report.skipped or report.when == "call":
            self.records.write(report.nodeid, report.outcome, seconds=report.duration)

    def _write_failure(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        crash = getattr(report.longrepr, "reprcrash", None)
        message = crash.message if crash else report.longreprtext.strip().rpartition("\n")[-1]
        self.records.write(report.nodeid, FAILED, message=message, traceback=report.longreprtext)
