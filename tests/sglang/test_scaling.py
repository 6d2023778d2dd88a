"""On CUDA the plugin applies routed_scaling_factor, and elsewhere these models do. Their blocks run both ways here."""

import functools

import pytest

from support import engine


@pytest.mark.parametrize("architecture", ["deepseek", "glm"])
@pytest.mark.parametrize(("model_on_cuda", "plugin_on_cuda"), [(True, True), (True, False), (False, True)])
def test_the_factor_is_applied_once_when_both_take_the_same_branch(architecture, model_on_cuda, plugin_on_cuda, tiny):
    prepare = functools.partial(engine.offline.scale_as_on_cuda, model_on_cuda, plugin_on_cuda)
    error = engine.block_error(tiny(architecture, "fp8"), prepare=prepare)
    assert error <= engine.BLOCK_TOLERANCE if model_on_cuda == plugin_on_cuda else error > 0.3
