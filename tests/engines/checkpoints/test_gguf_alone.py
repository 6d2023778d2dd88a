"""A GGUF file as the model of a real server, by its name on a mock of the hub."""

import json

import pytest

from local_server import serving
from support.engines.engine import ENGINE
from support.models import converted
from support.models.mock_hub import mock_hub
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement

ORIGINAL = "made-up/chat"
FILE = f"{ORIGINAL}-GGUF:Q8_0"
# It has a backslash and an n, which SGLang's own option for a template would turn into a new line.
TEMPLATE = "{{ 'a\\\\n' }}{% for message in messages %}{{ message.content }}{% endfor %}"


def publish(hub, original, root, fields):
    """Publishes the original and a file of it, and returns the path of that."""
    converted.convert({root / "bf16.gguf": (original,)})
    fields = {"general.source.repo_url": f"https://huggingface.co/{ORIGINAL}", **fields}
    path = converted.rewritten(root / "bf16.gguf", root / "chat-Q8_0.gguf", converted.in_mixed_types, fields)
    hub.publish(ORIGINAL, original)
    hub.publish(FILE.partition(":")[0], {path.name: path.read_bytes()})
    return path


@pytest.mark.exhaustive(except_on="sglang")
def test_a_file_is_served_alone_with_its_own_template_and_stop_token(tmp_path):
    original = converted.original(tmp_path / "original", "qwen3")
    fields = {"tokenizer.chat_template": TEMPLATE, "tokenizer.ggml.eot_token_id": 511}
    with mock_hub(tmp_path) as hub:
        path = publish(hub, original, tmp_path, fields)
        expected = converted.with_the_values_of(path, original, tmp_path / "rounded").logprobs
        flags = ["--moe-placement", "cpu", *(["--enforce-eager"] if ENGINE == "vllm" else [])]
        with serving(ENGINE, FILE, *flags) as server:
            assert disagreement(server.prompt_logprobs(PROMPT), expected) <= AGREEMENT
            name = FILE if ENGINE == "vllm" else FILE.replace(":", "-")
            with server.open("/v1/models") as response:
                assert json.load(response)["data"][0]["id"] == name
            request = {"messages": [{"role": "user", "content": "1"}], "max_tokens": 5, "logit_bias": {"511": 100}}
            reply = server.post("/v1/chat/completions", model=name, **request)
        assert reply["choices"][0]["finish_reason"] == "stop"
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len("a\\n1"), 1)
        assert not list(hub.cache.glob("*/snapshots/*/*.safetensors"))
        assert sum(hub.sent) < path.stat().st_size + 2 * (1 << 20) + 50_000  # its header is read twice before the rest
