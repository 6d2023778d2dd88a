from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod
from sglang.srt.models.deepseek_v2 import DeepseekV3ForCausalLM
from sglang.srt.models.glm4_moe import Glm4MoeForCausalLM
from sglang.srt.models.granitemoe import GraniteMoeForCausalLM
from sglang.srt.models.hunyuan_v3 import HYV3ForCausalLM
from sglang.srt.models.mixtral import MixtralForCausalLM
from sglang.srt.models.qwen3 import Qwen3ForCausalLM
from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

EntryClass = [
    DeepseekV3ForCausalLM,
    Glm4MoeForCausalLM,
    GraniteMoeForCausalLM,
    HYV3ForCausalLM,
    MixtralForCausalLM,
    Qwen3ForCausalLM,
    Qwen3MoeForCausalLM,
]

# Plain torch attention cannot prefill a latent cache in the multi-head form.
AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
