"""What tells the entries of one checkpoint apart."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.storage.store import entry


@dataclass(frozen=True)
class Share:
    """One rank's part of the experts, and how they are read."""

    is_made_up: bool
    quantize: str | None
    tp_rank: int
    tp_size: int
    expert_ids: tuple[int, ...]
    total_experts: int
    interleaved: bool

    @classmethod
    def of(cls, shard: LayerShard, quantize: str | None, is_made_up: bool) -> Self:
        return cls(
            is_made_up, quantize, shard.tp_rank, shard.tp_size, shard.expert_ids, shard.total_experts, shard.interleaved
        )

    @property
    def text(self) -> str:
        """The share in words, as listings show it. Layers' descriptions store this text, so it must not change."""
        parts = []
        if self.tp_size > 1:
            parts.append(f"rank {self.tp_rank} of {self.tp_size}")
        if len(self.expert_ids) < self.total_experts:
            parts.append(f"{len(self.expert_ids)} of {self.total_experts} experts, from {self.expert_ids[0]}")
        return ", ".join(parts) or "whole"

    def key(self, path: str) -> str:
        """Return the digest that a record has of this share. Made-up weights have no contents, so their path counts."""
        return entry.digest((path if self.is_made_up else None, self.interleaved, *self._fields()))

    def folder(self, store: Path, path: str, attempt: int = 0) -> Path:
        """Return the entry for a checkpoint that is first seen at this path. Further attempts give other names."""
        # A hub's snapshot is in a folder that has the model's name.
        title = re.sub(r".*models--(.*)/snapshots/[^/]*", r"\1", path).rpartition("/")[2]
        key = (path, *self._fields())
        return entry.entry_folder(store, title, (key, attempt) if attempt else key)

    def _fields(self) -> tuple[object, ...]:
        return self.is_made_up, self.quantize, self.tp_rank, self.tp_size, self.expert_ids
