"""Faults that several scenarios share, and the check that a scenario met its faults."""

MIXED = ("reset-before", "reset-after", "500", "503-after", "throttle", "cut", "foreign")
_HIDING = ("lag", "stale", "omit")


def fail_three_in_ten(box):
    """Each kind draws in turn, so each gets the rate that makes 30% in all."""
    for kind in MIXED:
        box.fail(kind, rate=1 - 0.7 ** (1 / len(MIXED)))


def assert_faults_struck(box):
    """A scenario whose fault never hit has shown nothing. One that is left to chance may miss."""
    missed = box.missed()
    assert [str(fault) for fault in missed if fault.rate is None] == [], "faults never struck"
    if by_chance := {fault.kind for fault in missed}:
        assert any(box.struck(kind) for kind in {*MIXED, *by_chance}), "no fault struck by chance"
    if any(map(box.struck, _HIDING)):
        assert any(call.hidden for call in box.calls), "no call was told less than the truth"
