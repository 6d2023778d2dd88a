"""Random matrices in ik_llama.cpp's interleaved types, and what its own decoders make of one in each."""

import numpy as np
import torch

from moe_plugin import Weight
from moe_plugin.core import reference
from moe_plugin.core.formats import FORMATS
from support.formats import Sample

# The type's id, the format of its plain rows, the fp16 scales of a block, and `fingerprint` of `example` as
# ik_llama.cpp decodes it at 8337e4cd3. BF16_R16 and MXFP4_R8 were held to the functions that write them instead.
TYPES = {
    "bf16_r16": (230, "bf16", 1, 0.401106),
    "q4_0_r8": (202, "q4_0", 1, 1.146014),
    "q5_0_r4": (206, "q5_0", 1, -0.133160),
    "q6_0_r4": (233, "q6_0", 1, 0.271037),
    "q8_0_r8": (208, "q8_0", 1, -0.319103),
    "mxfp4_r8": (353, "gguf_mxfp4", 0, 1.587087),
    "q2_k_r4": (210, "q2_k", 2, -0.897910),
    "q3_k_r4": (211, "q3_k", 1, 0.829016),
    "q4_k_r4": (212, "q4_k", 2, -0.857382),
    "q5_k_r4": (213, "q5_k", 2, -1.063284),
    "q6_k_r4": (214, "q6_k", 1, 0.703752),
    "q8_k_r8": (399, "q8_k_r1", 1, -0.974834),
    "iq1_s_r4": (219, "iq1_s_r1", 0, -1.092679),
    "iq1_m_r4": (229, "iq1_m_r1", 0, 1.540057),
    "iq2_xxs_r4": (216, "iq2_xxs", 1, 0.332830),
    "iq2_xs_r4": (217, "iq2_xs", 1, -1.370891),
    "iq2_s_r4": (222, "iq2_s", 1, 0.265783),
    "iq3_xxs_r4": (218, "iq3_xxs", 1, 0.351221),
    "iq3_s_r4": (221, "iq3_s", 1, 0.833195),
    "iq4_nl_r4": (220, "iq4_nl", 1, -0.999054),
    "iq4_xs_r8": (223, "iq4_xs", 1, -1.050782),
    "iq2_k_r4": (337, "iq2_k", 1, 0.607429),
    "iq3_k_r4": (338, "iq3_k", 1, 0.348073),
    "iq4_k_r4": (339, "iq4_k", 1, -0.692745),
    "iq5_k_r4": (340, "iq5_k", 1, -1.159512),
    "iq4_ks_r4": (344, "iq4_ks", 0, -0.245068),
    "iq5_ks_r4": (352, "iq5_ks", 0, -0.101745),
}


def random_bytes(name, shape, seed=0):
    """Random bytes, except in the scales that start each group of rows or of blocks."""
    _, plain, halves, _ = TYPES[name]
    format = FORMATS[plain]
    together = int(name.rpartition("_r")[2])
    rng = np.random.RandomState(seed)  # whose stream numpy never changes
    data = rng.randint(0, 256, (*shape[:-1], format.row_bytes(shape[-1])), np.uint8)
    if format.row_prefix_bytes:
        dtype = f"f{format.row_prefix_bytes}"
        scales = data.reshape(-1, together * data.shape[-1])[:, : together * format.row_prefix_bytes].view(dtype)
    else:
        scales = data.reshape(-1, together * format.unit_bytes)[:, : 2 * together * halves].view(np.float16)
    scales[:] = rng.uniform(0.25, 1, scales.shape) * rng.choice([-1, 1], scales.shape) / 64
    if plain == "gguf_mxfp4":
        data.reshape(-1, together * 17)[:, :together] = rng.randint(122, 126, (len(scales), together))
    return data


def example(name):
    return random_bytes(name, (32, 512))


def fingerprint(values):
    """A sum that any wrong or misplaced value changes."""
    return float((values * np.random.RandomState(0).standard_normal(values.shape)).sum() / np.linalg.norm(values))


def weight(name, data):
    return Weight(name, torch.from_numpy(data).view(FORMATS[TYPES[name][1]].dtypes[0]))


def sample(rng, shape, *, name):
    """Its values come from the plugin's decoding of whole matrices, which the fingerprints vouch for."""
    data = random_bytes(name, shape, rng.integers(1 << 31))
    whole = weight(name, data)
    values = np.stack([reference.dequantize(whole, expert).numpy() for expert in range(shape[0])])
    return Sample(name, {"data": torch.from_numpy(data).view(whole._format.dtypes[0])}, values)
