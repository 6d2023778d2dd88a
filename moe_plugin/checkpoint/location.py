"""Finds the files that an engine reads a model's weights from, without the network."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

_WEIGHTS = (".safetensors", ".bin", ".pt")
_CONFIGS = ("config.json", "hf_quant_config.json", "quantize_config.json", "model.safetensors.index.json")


@dataclass(frozen=True)
class Location:
    """As the engine was told it."""

    name: str  # a folder, or a name on Hugging Face
    revision: str | None = None
    download_folder: str | None = None

    def folder(self) -> Path | None:
        if Path(self.name).is_dir():
            return Path(self.name).resolve()
        with contextlib.suppress(ValueError):  # it is no name either
            for file in (*_CONFIGS, "model.safetensors"):
                if isinstance(
                    found := hub.try_to_load_from_cache(self.name, file, self.download_folder, self.revision), str
                ):
                    return Path(found).parent.resolve()
        return None


def files_in(folder: Path) -> list[Path]:
    """Those that decide the weights. There are none until some weights have been downloaded."""
    weights = sorted(path for path in folder.rglob("*") if path.suffix in _WEIGHTS)
    return weights and [*weights, *(folder / name for name in _CONFIGS)]
