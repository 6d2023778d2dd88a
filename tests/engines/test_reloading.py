import re

from support.engines import engine
from support.models import tiny_models
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement


def test_reloading_is_refused_before_any_weight_changes(tiny, tmp_path):
    model = tiny("qwen3")
    other = tiny_models.rewritten(model.folder, tmp_path / "other", lambda all: {k: t.flip(0) for k, t in all.items()})
    result = engine.run(model.folder, PROMPT, reload_from=other)
    assert re.search("reloading: .*False.*moe-plugin: weights cannot be reloaded", result.log)
    assert disagreement(result.logprobs, model.logprobs) <= AGREEMENT
