"""Lists and shapes as people type them."""

import re

from hypothesis import given
from hypothesis import strategies as st

from quantline.config.values import parse_shape, split_items, split_words

NAMES = st.lists(st.from_regex(r"[\w/.:-]+", fullmatch=True), min_size=1, max_size=5)
GAPS = st.sampled_from(["", " ", "  "])


@given(NAMES, GAPS, st.booleans())
def test_lists_round_trip(names, gap, trailing):
    text = f"{gap};{gap}".join(names) + ";" * trailing + gap
    assert split_items(text) == split_items(names) == names
    assert split_words(text) == split_words(text.replace(";", ",")) == names


@given(st.text("0123456789xX?, -.e²", max_size=12))
def test_a_shape_is_parsed_whole_or_refused(text):
    try:
        sizes = parse_shape(text)
    except ValueError as error:
        assert "is not a shape" in str(error)
    else:
        written = [
            None if part == "?" else int(part) for part in re.findall(r"-?[\d.e²]+|\?", text)
        ]
        assert list(sizes) == written
