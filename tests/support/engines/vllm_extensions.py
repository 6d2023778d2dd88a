"""A worker class and a load format such as a user of vLLM might add."""

from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.v1.worker.cpu_worker import CPUWorker


class UsersWorker(CPUWorker):
    def load_model(self, **options):
        super().load_model(**options)
        print("the user's worker has loaded", flush=True)


@register_model_loader("users")
class UsersLoader(DefaultModelLoader):
    def __init__(self, load_config):
        super().__init__(type(load_config)(load_format="safetensors"))

    def load_weights(self, model, model_config):
        super().load_weights(model, model_config)
        print("the user's loader has read", flush=True)
