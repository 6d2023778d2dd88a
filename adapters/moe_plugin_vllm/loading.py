"""Takes over vLLM's MoE layers while a worker builds and loads its model, and then any draft."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.names import experts_module
from moe_plugin.serving.dense import hidden_quantization
from moe_plugin.serving.dense.layers import OPAQUE, EngineMethods
from moe_plugin.serving.frontend import refusals
from moe_plugin.serving.loading import downloads, tensor_stream
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.serving.named_tensors import Named, change_while_loading
from moe_plugin_vllm import lora
from moe_plugin_vllm.layers import describe_layer, quantizes_while_loading, read_quantization
from moe_plugin_vllm.method import method_class
from moe_plugin_vllm.names import private


@dataclass(frozen=True)
class _Building:
    """The model that vLLM is building."""

    model_config: Any
    is_draft: bool
    is_dummy: bool
    location: Location


class Loading:
    """One worker's loading. `declared` is called with each model, before its checkpoint is read."""

    def __init__(self, config: Any, loader: Loader, declared: Callable[[Any], None]) -> None:
        self._config = config
        self._loader = loader
        self._declared = declared
        self._has_built_a_model = False
        self._begin(config.model_config, config.load_config)  # for loaders that never call `create_model`

    @contextlib.contextmanager
    def in_progress(self) -> Iterator[None]:
        """Have vLLM use our subclass of each of its loaders, and give every MoE layer the plugin's method.

        The method takes a patch, because `RoutedExperts.register_oot` does not reach the subclasses that gpt-oss and
        others have. It can go once that does.
        """
        load_configs = [self._config.load_config, getattr(self._config.speculative_config, "draft_load_config", None)]
        stock_classes = {
            config.load_format: type(private("get_model_loader")(config)) for config in load_configs if config
        }

        def get_quant_method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
            return self._method_for(layer, quant_config)

        with contextlib.ExitStack() as stack:
            for load_format, stock in stock_classes.items():
                _register(load_format, self._subclass_of(stock))
                stack.callback(_register, load_format, stock)
            stack.enter_context(patch.object(private("RoutedExperts"), "_get_quant_method", get_quant_method))
            yield

    def _subclass_of(self, stock: Any) -> type:
        """Return a subclass of one of vLLM's loaders, which tells this object of each step."""
        loading = self

        class PluginLoader(stock):
            """A loader that hands the plugin each model that it builds."""

            def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
                loading._begin(model_config, self.load_config)
                with loading._declaring():
                    model = super().create_model(vllm_config, model_config, prefix)
                loading._finish_declaring(model)
                return model

            def load_weights(self, model: Any, model_config: Any) -> None:
                """Read the checkpoint, and drop the stand-in parameters at once, so that vLLM's next steps see none."""
                if loading._loader.dense.reads_whole_file:  # vLLM starts its clock at the checkpoint's first file
                    self.counter_before_loading_weights = time.perf_counter()
                with _expecting_opaque_weights():
                    super().load_weights(model, model_config)
                loading._loader.complete()
                for _, layer in _moe_layers(model):
                    layer.quant_method.process_weights_after_loading(layer)

        class PluginReader(PluginLoader):
            """Such a loader that also skips the download of experts that will not be read."""

            def _prepare_weights(
                self,
                model_name_or_path: str,
                subfolder: Any,
                revision: Any,
                fall_back_to_pt: Any,
                allow_patterns_overrides: Any,
            ) -> Any:
                source = model_name_or_path
                if not (subfolder or allow_patterns_overrides):
                    source = loading._without_unread_experts(source, revision, self.load_config)
                return super()._prepare_weights(source, subfolder, revision, fall_back_to_pt, allow_patterns_overrides)

        return PluginReader if issubclass(stock, private("DefaultModelLoader")) else PluginLoader

    def _begin(self, model_config: Any, load_config: Any) -> None:
        """Note which model vLLM is about to build. Any after the first is a draft."""
        location = Location.of(model_config.model, model_config.revision, load_config.download_dir)
        self._building = _Building(model_config, self._has_built_a_model, load_config.load_format == "dummy", location)
        self._quantizations: dict[int, Any] = {}  # by the id of vLLM's config, which all its layers share

    @contextlib.contextmanager
    def _declaring_dense_layers(self) -> Iterator[None]:
        """Let the loader declare the weights of unquantized layers, if it is to pack them.

        A quantization config of our own would not do, since many models give their head and embedding none.
        """
        building = self._building
        model_config = building.model_config
        methods = EngineMethods(
            private("QuantizeMethodBase"),
            private("UnquantizedLinearMethod"),
            private("UnquantizedEmbeddingMethod"),
            name_of=lambda layer: layer.prefix,
            reads_vocabulary=model_config.head_dtype != model_config.dtype,
        )
        dense = self._loader.dense.begin_model(model_config.hf_config, methods, building.is_dummy)
        with contextlib.ExitStack() as stack:
            if dense:
                stock_methods: list[Any] = [methods.linear, methods.embedding]
                for method in stock_methods:
                    wrapper = functools.partialmethod(_call, dense.create_weights, method.create_weights)
                    stack.enter_context(patch.object(method, "create_weights", wrapper))
            yield

    def _declaring(self) -> contextlib.AbstractContextManager[None]:
        """Tell the loader what vLLM is about to build, and return the context in which to build it."""
        if not self._building.is_draft:
            return self._declaring_dense_layers()
        model_config = self._config.model_config
        is_mtp = getattr(self._config.speculative_config, "method", None) == "mtp"
        if is_mtp and self._building.model_config.model == model_config.model:
            self._loader.dense.begin_mtp_draft(model_config.hf_config, self._building.is_dummy)
        return contextlib.nullcontext()

    def _method_for(self, layer: Any, quant_config: Any) -> Any:
        """Return the plugin's method for a layer, or raise if vLLM is to quantize its experts."""
        building = self._building
        if id(quant_config) not in self._quantizations:
            self._quantizations[id(quant_config)] = read_quantization(
                building.model_config, quant_config, building.location
            )
        quantization = self._quantizations[id(quant_config)]
        shard = describe_layer(layer, building.model_config, quantization, building.is_draft, building.is_dummy)
        if quantizes_while_loading(layer, quant_config, building.model_config) and not self._loader.reads_gguf(shard):
            raise refusals.unsupported_format(layer.layer_name, type(quant_config).__name__)
        lora.decline(layer, self._config.lora_config)
        return method_class()(layer.moe_config, shard, self._loader)

    def _finish_declaring(self, model: Any) -> None:
        """Check the MoE layers of a model that has been built, and prepare the reading of its checkpoint."""
        self._has_built_a_model = True
        layers = _moe_layers(model)
        for path, layer in layers:
            if not isinstance(layer.quant_method, method_class()):
                raise refusals.runs_its_own_way(layer.layer_name)
            layer.quant_method.served.find_router(model.get_submodule(".".join(path.split(".")[:-2])))
        model_config = self._building.model_config
        location = self._building.location
        is_hidden = hidden_quantization.is_hidden(model_config.hf_config)
        hidden = read_quantization(model_config, None, location) if is_hidden else None
        self._loader.dense.take_over(model, self._building.is_draft, hidden)
        tensor_stream.correct_while_loading(model, location, [layer.quant_method.served.shard for _, layer in layers])
        if any(layer.quant_method.has_unknown_format for _, layer in layers):
            change_while_loading(model, _without_experts)
        self._declared(model)

    def _without_unread_experts(self, name: str, revision: Any, load_config: Any) -> str:
        """Return where vLLM is to read a checkpoint from, so that it downloads no experts that go unread."""
        if name != self._config.model_config.model or private("envs").VLLM_USE_MODELSCOPE:
            return name

        def has_mistral_files() -> bool:
            return bool(private("list_filtered_repo_files")(name, ["consolidated*.safetensors"], revision))

        model = Location(name, revision, load_config.download_dir)
        return downloads.instead_of(self._loader, model, load_config.load_format, has_mistral_files)


def _call(method: Any, wrapper: Callable[..., None], stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    wrapper(stock, method, *args, **kwargs)


@contextlib.contextmanager
def _expecting_opaque_weights() -> Iterator[None]:
    """Keep vLLM from warning, for each packed layer, that its parameter's dtype is not the checkpoint's."""

    def is_news(record: logging.LogRecord) -> bool:
        return not (isinstance(record.args, tuple) and record.args and record.args[-1] is OPAQUE)

    logger = logging.getLogger(private("AutoWeightsLoader").__module__)
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _moe_layers(model: Any) -> list[tuple[str, Any]]:
    return [(path, layer) for path, layer in model.named_modules() if isinstance(layer, private("RoutedExperts"))]


def _register(load_format: str, loader_class: type) -> None:
    """Register a loader under a format that vLLM already has, without vLLM's warning about that."""
    register = private("register_model_loader")
    with patch.object(logging.getLogger(register.__module__), "disabled", True):
        register(load_format)(loader_class)


def _without_experts(weights: Iterable[Named]) -> Iterable[Named]:
    """Return the tensors less the routed experts, for a model that has no parameters for those."""
    return ((name, tensor) for name, tensor in weights if not experts_module(name))
