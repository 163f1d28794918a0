"""Marks that several tests share."""

import pytest


def slow_after(count, cases):
    """Only the first cases are in `scripts/test --quick`."""
    return [
        pytest.param(case, marks=[pytest.mark.slow] if index >= count else [])
        for index, case in enumerate(cases)
    ]
