from sglang.srt.models.granitemoe import GraniteMoeForCausalLM
from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

EntryClass = [GraniteMoeForCausalLM, Qwen3MoeForCausalLM]
