"""A pytest plugin that writes each test's result when it ends, and not at the end of all."""

import json
import os
from pathlib import Path


def pytest_runtest_logreport(report):
    # Under xdist, both the worker and the main process get each report.
    if "PYTEST_XDIST_WORKER" in os.environ or (report.passed and report.when != "call"):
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
