import torch
from compressed_tensors.compressors import pack_to_int32
from vllm.model_executor.layers.quantization.utils import quant_utils

from support.models import checkpoints


def test_the_test_checkpoints_are_packed_as_the_real_tools_pack():
    codes = torch.randint(16, (64, 32), generator=torch.Generator().manual_seed(0))
    assert torch.equal(checkpoints.pack(codes), pack_to_int32((codes - 8).to(torch.int8), 4))
    assert torch.equal(checkpoints.pack(codes.T).T, pack_to_int32((codes - 8).to(torch.int8), 4, packed_dim=0))
    assert torch.equal(checkpoints.pack(codes).T, quant_utils.gptq_pack(codes.T, 4, 32, 64))
    assert torch.equal(checkpoints.pack(codes.T, order=checkpoints.AWQ_ORDER), quant_utils.awq_pack(codes.T, 4, 32, 64))
