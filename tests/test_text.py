"""Shortening and tables, which every report and message shares."""

from hypothesis import given, settings
from hypothesis import strategies as st

from anabranch._text import brief, one_line, table


@settings(derandomize=True, deadline=None)
@given(st.text("ab \n\t"), st.integers(4, 12))
def test_a_text_is_whole_or_marked_as_cut(text, width):
    whole = " ".join(text.split())
    for line, mark in ((brief(text, width), "…"), (one_line(text, width), "...")):
        assert line == (whole if len(whole) <= width else whole[: width - len(mark)] + mark)


def test_a_line_for_a_terminal_has_no_control_codes_and_still_fits():
    assert one_line("\x1b[2J" * 9, 12) == "\\x1b[2J\\x..."


def test_columns_line_up_on_a_terminal():
    rows = [["名前", "1", "a"], ["b", "200", ""], ["far too wide", "3", "c"]]
    assert table(rows, right=[1], widest=5) == [
        "名前     1  a",
        "b      200",
        "far too wide    3  c",
    ]
