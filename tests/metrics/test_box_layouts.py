import pytest

from graphs import normal
from quantline.metrics.box_layouts import find_layout


@pytest.mark.parametrize(("name", "is_plain"), [("features", False), ("pred_boxes", True)])
def test_any_numbers_beside_four_columns_are_plainly_boxes_only_by_name(name, is_plain):
    outputs = {name: abs(normal(1, 16, 4)), "other": normal(1, 16, 7)}
    assert find_layout([outputs], is_named=False).is_plain == is_plain
