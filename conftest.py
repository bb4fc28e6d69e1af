"""Options for the whole suite, including the doctests outside tests/."""

import os


def pytest_configure(config):
    if config.getoption("numprocesses"):  # the workers inherit it, and there is one per core
        os.environ["OMP_NUM_THREADS"] = "1"
