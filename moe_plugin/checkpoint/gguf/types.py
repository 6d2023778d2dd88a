"""What a tensor's type id means, in llama.cpp and in ik_llama.cpp."""

from gguf import GGMLQuantizationType

from moe_plugin.core.formats import FORMATS, INTERLEAVED, Format, Interleaving

# Forks number their own types from about here, so an id from here on is believed only if the tensor's size agrees.
FIRST_CONTESTED_ID = 40

_IK_TYPES = """
    31 Q4_0_4_4    32 Q4_0_4_8    33 Q4_0_8_8    36 I2_S        133 Q6_0       134 IQ1_BN      135 IQ2_BN
    137 IQ2_K      138 IQ3_K      139 IQ4_K      140 IQ5_K      141 IQ6_K      144 IQ4_KS      145 IQ2_KS
    146 IQ4_KSS    151 Q8_KV      152 IQ5_KS     153 IQ2_KT     154 IQ3_KT     155 IQ4_KT      156 IQ3_KS
    157 IQ2_KL     158 IQ1_KT     202 Q4_0_R8    206 Q5_0_R4    208 Q8_0_R8    210 Q2_K_R4     211 Q3_K_R4
    212 Q4_K_R4    213 Q5_K_R4    214 Q6_K_R4    216 IQ2_XXS_R4 217 IQ2_XS_R4  218 IQ3_XXS_R4  219 IQ1_S_R4
    220 IQ4_NL_R4  221 IQ3_S_R4   222 IQ2_S_R4   223 IQ4_XS_R8  229 IQ1_M_R4   230 BF16_R16    233 Q6_0_R4
    335 IQ2_BN_R4  337 IQ2_K_R4   338 IQ3_K_R4   339 IQ4_K_R4   340 IQ5_K_R4   344 IQ4_KS_R4   352 IQ5_KS_R4
    353 MXFP4_R8   397 Q8_K_R16   398 Q8_KV_R8   399 Q8_K_R8
""".split()  # noqa: SIM905

TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType} | {42: "Q2_0", 43: "F8_E4M3"}
TYPE_NAMES |= dict(zip(map(int, _IK_TYPES[::2]), _IK_TYPES[1::2], strict=True))
_FORMAT_NAMES = {"F16": "fp16", "F8_E4M3": "fp8", "MXFP4": "gguf_mxfp4", "NVFP4": "gguf_nvfp4"}


def type_name(type_id: int) -> str:
    return TYPE_NAMES.get(type_id, f"type {type_id}")


def format_of(name: str) -> Format | None:
    """Return the format that the type of this name is served in, or None if there is none."""
    interleaving = interleaving_of(name)
    return interleaving.format if interleaving else FORMATS.get(_FORMAT_NAMES.get(name, name.lower()))


def interleaving_of(name: str) -> Interleaving | None:
    """Return how the type of this name interleaves its rows, or None if it does not."""
    return INTERLEAVED.get(name.lower())
