import gguf
import numpy as np


def write_gguf(path, tensors, layers=2, architecture="qwen3moe", sizes=None, **options):
    """`tensors` maps a name to an array of floats, or to an array of bytes and its type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_name("made-up model")
    writer.add_block_count(layers)
    for key, value in (sizes or {}).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}*.gguf"))[0]
