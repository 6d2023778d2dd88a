"""The bytes of packed experts, through the structures of csrc/common/packed_layer.h."""

import ctypes
import hashlib
from ctypes import POINTER, Structure, c_char, c_int, c_size_t, c_void_p


class _Slice(Structure):
    _fields_ = (("bank", c_void_p), ("expert_bytes", c_size_t), ("parts", c_char * 48 * 3))


class _Layer(Structure):
    _fields_ = (("head", c_void_p * 2), ("slices", POINTER(_Slice)), ("slice_count", c_int), ("experts", c_int))


def packed_digests(layers):
    """Of what each layer keeps in RAM."""
    digests = []
    for host in filter(None, (getattr(layer, "host", layer) for layer in layers)):
        packed = _Layer.from_address(host.packed().value)
        banks = [
            ctypes.string_at(each.bank, packed.experts * each.expert_bytes)
            for each in packed.slices[: packed.slice_count]
        ]
        assert sum(map(len, banks)) == host.nbytes
        digests.append(hashlib.sha256(b"".join(banks)).hexdigest())
    return digests
