import pytest

from moe_plugin.engines import ENGINES
from support.engines.engine import ENGINE, IS_PREVIOUS
from support.engines.model_classes import BY_ENGINE


@pytest.mark.skipif(IS_PREVIOUS, reason="it knows the current release")
def test_the_planner_knows_which_models_the_engine_has():
    engine = ENGINES[ENGINE]
    assert engine.model_classes == BY_ENGINE[ENGINE]()
    for start in (*engine.runs_its_own_experts, *engine.lacks_drafts_of):
        assert any(name.startswith(start) for name in engine.model_classes), start
