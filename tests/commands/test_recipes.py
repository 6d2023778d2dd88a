"""The manual's recipes, and the README's sample, are what `moe-plugin plan` prints."""

import pytest

from support.manual import recipes
from support.tools import ROOT


@pytest.mark.parametrize("page", recipes.PAGES)
def test_the_page_is_what_the_plan_prints(page):
    text = (ROOT / page).read_text()
    assert "<!-- generated: " in text
    assert text == recipes.regenerated(page), "run scripts/write-recipes"
