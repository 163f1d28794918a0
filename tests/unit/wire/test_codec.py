import pytest
from hypothesis import given
from hypothesis import strategies as st

from ec2gahp.wire import codec

awkward = st.lists(st.sampled_from([b" ", b"\\", b"\r", b"\n", b"a", b"\xff", "é".encode()]))
field = (st.binary() | awkward.map(b"".join)).map(lambda b: b.decode(errors="surrogateescape"))


@given(st.lists(st.lists(field, min_size=1)), st.sampled_from([b"\n", b"\r\n"]), st.integers(1, 9))
def test_fields_survive_a_round_trip_in_any_chunks(lines, ending, size):
    data = b"".join(codec.join(line) + ending for line in lines)
    splitter = codec.LineSplitter()
    chunks = (data[start : start + size] for start in range(0, len(data), size))
    assert [codec.split(line) for chunk in chunks for line in splitter.feed(chunk)] == lines


def test_the_four_escapes_and_null():
    assert codec.join(["a b\\\r\n\t", None, ""]) == b"a\\ b\\\\\\\r\\\n\t NULL "


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_the_limit_is_exact(ending):
    lines = codec.LineSplitter(limit=4).feed(ending.join([b"1234", b"12345", b"ok", b""]))
    assert list(lines) == [b"1234", None, b"ok"]


@pytest.mark.parametrize("size", [1, 2, 100])
def test_a_line_that_is_too_long_ends_only_at_an_unescaped_newline(size):
    data = b"123456\\\nQUIT\\\\\nnext\n"
    splitter = codec.LineSplitter(limit=4)
    chunks = (data[start : start + size] for start in range(0, len(data), size))
    assert [line for chunk in chunks for line in splitter.feed(chunk)] == [None, b"next"]
