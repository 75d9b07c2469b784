"""A pytest plugin that writes each test's result when it ends, and not at the end of all."""

import json
import os
from pathlib import Path


class ResultWriter:
    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        result = {
            "test": report.nodeid,
            "outcome": report.outcome,
            "seconds": round(report.duration, 1),
            "details": report.longreprtext,
            "output": report.capstdout,
        }
        with Path(os.environ["QUARTET_TEST_RESULTS"]).open("a") as file:
            print(json.dumps(result), file=file)


def pytest_configure(config):
    # xdist's workers pass their reports on to the main process.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(ResultWriter())
