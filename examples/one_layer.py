"""One layer of int4 experts, with no engine."""

import torch

from moe_plugin import Experts, Weight

EXPERTS, WIDTH, INTERMEDIATE, TOP_K, TOKENS = 8, 512, 256, 2, 4


def random_int4(rows: int, columns: int) -> Weight:
    """Two weights to a byte, and a scale for every 32."""
    packed = torch.randint(256, (EXPERTS, rows, columns // 2), dtype=torch.uint8)
    return Weight("int4", packed, torch.full((EXPERTS, rows, columns // 32), 0.01, dtype=torch.bfloat16))


experts = Experts(
    gate=random_int4(INTERMEDIATE, WIDTH), up=random_int4(INTERMEDIATE, WIDTH), down=random_int4(WIDTH, INTERMEDIATE)
)

x = torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16)
topk_weights, topk_ids = torch.randn(TOKENS, EXPERTS).softmax(dim=1).topk(TOP_K)
topk_ids[-1] = -1  # padding: this token costs nothing and gives zeros

print(f"{experts.kernel}, {experts.nbytes} bytes")
print(experts(x, topk_ids, topk_weights)[:, :4])
