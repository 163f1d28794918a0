"""Marks that several tests share."""

import importlib.util

import pytest

needs_bindings = pytest.mark.skipif(
    not importlib.util.find_spec("classad2"), reason="HTCondor has no bindings for this Python"
)


def slow_after(count, cases):
    """Only the first cases are in `scripts/test --quick`."""
    return [
        pytest.param(case, marks=[pytest.mark.slow] if index >= count else [])
        for index, case in enumerate(cases)
    ]
