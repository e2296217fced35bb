"""A --cases file, as people really save it."""

import pytest

from slipstream.harness.batch.cases import read_cases
from slipstream.harness.errors import HarnessError

WANTED = [["6.text=a, b; ü", "KSampler.seed=1"], ["KSampler.seed=2"]]


def cases_in(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "cases").write_bytes(text.encode(encoding))
    return list(read_cases(path).values())


@pytest.mark.parametrize(
    "text",
    [
        '6.text,KSampler.seed\n"a, b; ü",1\n,2',
        '\ufeff\r\n6.text; KSampler.seed;\r\n"a, b; ü"; 1;\r\n;;\r\n;2;\r\n',
        "6.text\tKSampler.seed\ra, b; ü\t1\r\t2\r",
        '{"6.text": "a, b; ü", "KSampler.seed": 1}\r\n\r\n{"KSampler.seed": 2, "6.text": null}\n',
    ],
)
def test_each_form_gives_the_same_cases(tmp_path, text):
    assert cases_in(tmp_path, text) == WANTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no case"),
        ("6.text\n", "has no case"),
        ("My prompts\n6.text\na", "line 1: the column 'My prompts' is not of the form"),
        ("6.text,6.text\na,b", "is there twice"),
        ("6.text,3.seed\na,b,1", "line 2 does not have the header's cells"),
        ('6.text\n"a\nb', "Close its quotes"),
        ('{"6.text": "a"}\n[1]', "line 2 is not one JSON object"),
    ],
)
def test_a_file_that_is_ambiguous_is_named(tmp_path, text, cause):
    with pytest.raises(HarnessError, match=cause):
        cases_in(tmp_path, text)


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(HarnessError, match="Save it as UTF-8"):
        cases_in(tmp_path, "6.text\nü", "cp1252")
