"""A small coding agent on the `openai` client, for a server that `moe-plugin plan`'s command has started: URL

The model reads a file of a made-up project through a tool. Each later request repeats the long first one, so the server
takes that from its prefix cache. An example of a URL is http://127.0.0.1:8000/v1.
"""

import json
import sys
from dataclasses import dataclass, field
from typing import Any

import openai

PARTS = ("accounts", "billing", "catalog", "orders", "search")
FILES = {f"shop/{part}/{name}.py": "" for part in PARTS for name in ("models", "views", "forms", "tasks", "tests")}
FILES["settings.toml"] = 'host = "localhost"\nport = 8417\n'
TASK = "The project has these files:\n{}\n\nRead the file settings.toml, and tell me which port is set in it."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "description": "Read a file of the project.",
            "parameters": {
                "type": "object",
                "properties": {"path": {"type": "string", "description": "The path of the file."}},
                "required": ["path"],
            },
        },
    }
]
MOST_STEPS = 4


@dataclass
class Run:
    """What an agent has done."""

    answer: str = ""
    files_read: list[str] = field(default_factory=list)
    prompts: list[tuple[int, int]] = field(default_factory=list)  # each one's tokens, and those that were cached

    def __str__(self) -> str:
        steps = (f"A prompt of {tokens} tokens, {cached} of them from the cache." for tokens, cached in self.prompts)
        return "\n".join([*steps, f"Files read: {', '.join(self.files_read)}", f"Answer: {self.answer}"])


def run(url: str, first_choice: str = "auto", max_tokens: int = 2048) -> Run:
    """Let the model call tools until it answers. With "required" as `first_choice`, it must begin with a call."""
    client: Any = openai.OpenAI(base_url=url, api_key="none")
    model = client.models.list().data[0].id
    messages: list[dict[str, Any]] = [{"role": "user", "content": TASK.format("\n".join(FILES))}]
    done = Run()
    for step in range(MOST_STEPS):
        reply = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=TOOLS,
            tool_choice="auto" if step else first_choice,
            temperature=0,
            max_tokens=max_tokens,
        )
        details = reply.usage.prompt_tokens_details
        done.prompts.append((reply.usage.prompt_tokens, details.cached_tokens if details else 0))
        message = reply.choices[0].message
        if not message.tool_calls:
            done.answer = message.content
            break
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            path = str(json.loads(call.function.arguments).get("path"))
            done.files_read.append(path)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": FILES.get(path, "No such file.")})
    return done


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} URL")
    print(run(sys.argv[1]))
