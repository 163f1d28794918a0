import classad2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ec2gahp.enhanced import ads
from ec2gahp.enhanced.ads import Ad
from tests.enhanced.bench import CAPTURES


@pytest.mark.parametrize("hook", ["translate", "status", "finalize", "cleanup"])
def test_real_ads_read_as_htcondor_reads_them(hook):
    text = (CAPTURES / f"{hook}.stdin").read_text().rpartition("------\n")[2]
    theirs, ours = classad2.parseOne(text, classad2.ParserType.Old), Ad(text)
    assert len(theirs) > 50
    for name in theirs:
        value = theirs.eval(name)
        assert ours.value(name.upper()) == (None if isinstance(value, classad2.Value) else value)


@settings(derandomize=True, deadline=None)
@given(st.text('ab\\" é$(;'))
def test_a_string_stays_a_string(text):
    printed = ads.render({"A": text, "B": 1})
    assert Ad(printed).value("A") == text
    assert dict(classad2.parseOne(printed, classad2.ParserType.Old)) == {"A": text, "B": 1}


def test_a_newline_cannot_start_another_attribute():
    with pytest.raises(ValueError, match="cannot hold"):
        ads.render({"A": 'x"\nOwner = "root'})


def test_expressions_are_evaluated():
    ad = Ad('A = strcat("x", B)\nB = "y"\nC = "p" == "q"\nD = Nothing + 1\n')
    assert [ad.value(name) for name in "ACD"] == ["xy", False, None]


def test_input_without_its_separator_is_refused():
    with pytest.raises(ValueError, match="dashes"):
        ads.split("A = 1\n")
