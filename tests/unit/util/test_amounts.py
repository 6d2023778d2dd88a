import pytest

from moe_plugin.util.amounts import Amount


@pytest.mark.parametrize(
    ("texts", "value", "unit"),
    [
        (["32", " 32 ", "32.0"], 32, "experts"),
        (["25%", "25 %", "25.0%"], 0.25, "share"),
        (["12GiB", "12G", "12 GB", "12gib", "12Gi", "12288MiB"], 12 << 30, "bytes"),
        ([".5T"], 1 << 39, "bytes"),
    ],
)
def test_amounts_are_read_as_people_type_them(texts, value, unit):
    assert {Amount.parse(text) for text in texts} == {Amount(value, unit)}
