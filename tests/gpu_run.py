"""A pytest plugin for `make gpu`, whose run may be cut short at any moment.

It puts the most telling tests first, prints each result and traceback as it comes, and ends by
counting the tests that were skipped, by reason, and those that were never reached.
"""

import collections

import pytest

# Atomic additions, sorts and rounding are where a GPU differs most from a CPU.
FIRST = [
    "tests/scenarios/",
    "tests/test_collisions.py",
    "tests/kernels/",
    "tests/rowsparse/",
    "tests/optimizers/",
    "tests/encoding/",
    "tests/products/",
]


def rank(item):
    for place, prefix in enumerate(FIRST):
        if item.nodeid.startswith(prefix):
            return place
    return len(FIRST)


class Progress:
    """Runs in xdist's controller, which gets the reports of all the workers."""

    def __init__(self):
        self.collected = set()
        self.finished = set()

    def pytest_xdist_node_collection_finished(self, ids):
        self.collected.update(ids)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self):
        """Silence the dots, since each test gets a line."""
        category, _letter, word = yield
        return category, "", word

    def pytest_collectreport(self, report):
        if report.failed:
            print(f"failed to import {report.nodeid}\n{report.longreprtext}")

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        self.finished.add(report.nodeid)
        if report.skipped:
            print(f"skipped {report.nodeid}: {reason_for(report)}")
        else:
            print(f"{report.outcome} {report.nodeid} in {report.duration:.1f} s")
        if report.failed:
            print(report.longreprtext)

    def pytest_terminal_summary(self, terminalreporter):
        reasons = collections.Counter(map(reason_for, terminalreporter.stats.get("skipped", [])))
        for reason, count in reasons.most_common():
            terminalreporter.write_line(f"{count} skipped: {reason}")
        terminalreporter.write_line(f"{len(self.collected - self.finished)} not reached")


def reason_for(report):
    if hasattr(report, "wasxfail"):
        return "expected to fail"
    _path, _line, reason = report.longrepr
    return reason.removeprefix("Skipped: ")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Progress())


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=rank)
