"""The reference names every key of the config."""

from pathlib import Path

from quantline.config.schema import SECTION_OF

ROOT = Path(__file__).parents[2]


def test_every_key_is_documented():
    text = (ROOT / "docs" / "reference" / "config.md").read_text()
    assert [key for key in SECTION_OF if f"`{key}`" not in text] == []
