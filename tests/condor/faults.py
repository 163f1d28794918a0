"""Faults that several scenarios share."""

MIXED = ("reset-before", "reset-after", "500", "503-after", "throttle", "cut", "foreign")


def fail_three_in_ten(box):
    """Each kind draws in turn, so each gets the rate that makes 30% in all."""
    for kind in MIXED:
        box.fail(kind, rate=1 - 0.7 ** (1 / len(MIXED)))
