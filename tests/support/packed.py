"""The bytes of packed experts."""

import ctypes
import hashlib


def expert_bytes(packed, slot):
    """As if it were not sliced: for each projection its tiles, its bias and its multiplier."""
    pieces = []
    for role in range(3):
        starts = [
            bank.address + slot * each.expert_bytes for bank, each in zip(packed.banks, packed.slices, strict=True)
        ]
        parts = [(start, each.parts[role]) for start, each in zip(starts, packed.slices, strict=True)]
        if parts[0][1].tile_bytes:
            pieces += [(start + part.tiles_offset, part.bias_offset - part.tiles_offset) for start, part in parts]
            pieces += [(start + part.bias_offset, part.multiplier_offset - part.bias_offset) for start, part in parts]
            pieces.append((parts[0][0] + parts[0][1].multiplier_offset, 4))
    return b"".join(ctypes.string_at(*piece) for piece in pieces)


def packed_digests(layers):
    """Of what each layer keeps in RAM, unless that comes from a store."""
    held = [layer.on_host for layer in layers if layer.on_host.experts and not layer.on_host.cache]
    whole = (b"".join(expert_bytes(packed, slot) for slot in range(len(packed.experts))) for packed in held)
    return [hashlib.sha256(each).hexdigest() for each in whole]
