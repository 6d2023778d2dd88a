"""Finds a model's config and headers, in a folder or on the Hugging Face hub. No weight is read."""

import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import SafetensorsFileMetadata, validate_repo_id

from moe_plugin.checkpoint.hub.file import HubError, if_there
from moe_plugin.checkpoint.weight_files import MODELOPT_CONFIG, SINGLE_FILE, index_name
from moe_plugin.core.quantizing import SOURCE_FORMATS
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.sizes import WeightSizes
from moe_plugin.util.paths import absolute_path

_CONFIG = "config.json"
_INDEX = index_name("model")
_TEMPLATE = "chat_template.jinja"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_QUANTIZERS_CONFIGS = (MODELOPT_CONFIG, "quantize_config.json")


@dataclass(frozen=True)
class Model:
    """What a plan knows of a model: its layers, and the sizes of its weights."""

    name: str  # as an engine takes it
    architecture: Architecture
    weights: WeightSizes
    basis: str  # what the sizes come from
    gguf: str | None = None  # as --moe-gguf takes it
    notes: tuple[str, ...] = ()
    is_named_by_file: bool = False  # an engine is given the GGUF file alone, and finds the model from that


def read_model(name: str) -> Model:
    """Return the model of a folder or a Hugging Face name. Raise ValueError if it is dense or cannot be planned."""
    folder, is_local = _locate(name)
    name = str(folder) if is_local else name
    values = _config_in(folder)
    dense_error = ValueError(f"{name} is a dense model: its config has no routed experts. Serve it without moe-plugin.")
    if "expert" not in json.dumps(values):  # whatever it calls its other sizes
        raise dense_error
    try:
        architecture = Architecture.parse(values)
        config = architecture.config
        for key, value in (("num_experts_per_tok", config.top_k), ("intermediate_size", config.expert_intermediate)):
            if config.experts and not value:
                raise ValueError(f"{key} is missing")
        local_folder = folder if is_local else None
        model = _sized(name, architecture, local_folder) if config.experts else None
    except ValueError as error:
        raise ValueError(f"cannot plan from the config of {name}: {error}. Correct it, or use another model.") from None
    if not (model and model.weights.routed):
        raise dense_error
    return model


def _sized(name: str, architecture: Architecture, folder: Path | None) -> Model:
    """Return the model with its sizes, from its headers or else from its config. With no folder, the hub is asked."""
    notes = []
    tensors = {}
    try:
        tensors = _local_tensors(folder) if folder else _remote_tensors(name)
    except Exception as error:  # the config is enough, whatever is wrong with a file or the connection
        notes.append(
            f"The checkpoint's headers cannot be read ({_first_sentence(error)}), so the sizes come from its config."
        )
    weights = WeightSizes.of_headers(architecture, tensors)
    basis = "headers" if weights else "config"
    if not weights:
        weights = WeightSizes.calculate(architecture)
        if tensors:
            notes.append("The safetensors files hold only a part of the model, so the sizes come from its config.")
        if architecture.config.quantization_config and all(layer.format in SOURCE_FORMATS for layer in weights.routed):
            notes.append("The quantization_config covers no routed expert, so they count as 16-bit. Check its targets.")
    return Model(name, architecture.with_moe_layers(weights.moe_layers), weights, basis, notes=tuple(notes))


def read_config(name: str) -> dict[str, Any]:
    return _config_in(_locate(name)[0])


def read_chat_template(name: str) -> str:
    """Return the chat template of a folder or a Hugging Face name. It is empty if none can be read."""
    for file in (_TEMPLATE, _TOKENIZER_CONFIG):
        with contextlib.suppress(OSError, ValueError, HubError):
            path = Path(name, file) if Path(name).is_dir() else _fetch(name, file)
            if path:
                return path.read_text() if file == _TEMPLATE else str(read_json(path).get("chat_template") or "")
    return ""


def _fetch(name: str, file: str) -> Path | None:
    """Return a small file of a model on the hub, or None if it has none of that name."""
    path = if_there(lambda: hub.hf_hub_download(name, file))
    return Path(path) if path else None


def _config_in(folder: Path) -> dict[str, Any]:
    """Return a folder's config, with any part of it that an older quantizer has written to a file of its own."""
    values = read_json(folder / _CONFIG)
    for path in (folder / name for name in _QUANTIZERS_CONFIGS):
        if not values.get("quantization_config") and path.is_file():
            separate = read_json(path)
            values["quantization_config"] = separate.get("quantization") or {"quant_method": "gptq", **separate}
    return values


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())  # which knows of UTF-16, and of byte order marks
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. Give the folder that holds {_CONFIG}.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}). Correct it, or restore the original.") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} holds no JSON object. Correct it, or restore the original.")
    return values


def _locate(name: str) -> tuple[Path, bool]:
    """Return the folder with the config, and whether the name was a path."""
    path = absolute_path(name)
    if name and path.is_dir():
        return path, True
    if path.is_file():
        if path.name != _CONFIG:
            raise ValueError(f"{name} is neither a {_CONFIG} nor a .gguf file. Give the model's folder.")
        return path.parent, True
    folder = _fetch_config(name).parent
    with contextlib.suppress(OSError, errors.EntryNotFoundError):
        hub.hf_hub_download(name, MODELOPT_CONFIG, revision=folder.name)
    return folder, False


def _fetch_config(name: str) -> Path:
    try:
        validate_repo_id(name)
        path = _fetch(name, _CONFIG)
    except errors.HFValidationError:
        raise ValueError(
            f"{name!r} does not exist. Give a folder, a .gguf file or a Hugging Face name such as Qwen/Qwen3-30B-A3B."
        ) from None
    except HubError as error:
        raise ValueError(f"{name} is no folder, and {error} Or give a folder that holds its {_CONFIG}.") from None
    if not path:
        raise ValueError(f"{name} has no {_CONFIG} on Hugging Face. For GGUF, add a tag such as :Q4_K_M.")
    return path


def _first_sentence(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__


def _local_tensors(folder: Path) -> dict[str, int]:
    """Return the bytes of each tensor, or nothing unless the whole checkpoint is there."""
    if (folder / _INDEX).is_file():
        names = read_json(folder / _INDEX).get("weight_map")
        files = [folder / name for name in set(map(str, names.values()))] if isinstance(names, dict) else []
    elif (folder / SINGLE_FILE).is_file():
        files = [folder / SINGLE_FILE]
    else:
        files = [path for path in folder.glob("*.safetensors") if not re.search("-of-|^adapter", path.name)]
    if not all(path.is_file() for path in files):
        return {}
    return _sizes(map(hub.parse_local_safetensors_file_metadata, files))


def _remote_tensors(name: str) -> dict[str, int]:
    return {} if hub.is_offline_mode() else _sizes(hub.get_safetensors_metadata(name).files_metadata.values())


def _sizes(files: Iterable[SafetensorsFileMetadata]) -> dict[str, int]:
    """Return the bytes of each tensor in these headers."""
    offsets = {name: tensor.data_offsets for file in files for name, tensor in file.tensors.items()}
    sizes = {name: stop - start for name, (start, stop) in offsets.items()}
    for name, size in sizes.items():
        if type(size) is not int or not 0 <= size < 1 << 50:
            raise ValueError(f"the offsets of {name} are impossible")
    return sizes
