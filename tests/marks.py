"""Marks that several tests share."""

import pytest


def classad_library():
    """Skips the caller on a Python for which HTCondor has built no bindings."""
    return pytest.importorskip("classad2", reason="HTCondor's bindings are not installed")


def slow_after(count, cases):
    """Only the first cases are in `scripts/test --quick`."""
    return [
        pytest.param(case, marks=[pytest.mark.slow] if index >= count else [])
        for index, case in enumerate(cases)
    ]
