import gguf
import numpy as np

# From ggml.h of llama.cpp and of ik_llama.cpp, for the types that the gguf package lacks.
TYPE_IDS = {"Q2_0": 42, "IQ2_K": 137, "IQ3_K": 138, "IQ4_K": 139, "IQ5_K": 140, "IQ6_K": 141, "IQ4_KS": 144}
TYPE_IDS |= {"IQ2_KS": 145, "IQ4_KSS": 146, "IQ5_KS": 152, "IQ3_KS": 156, "IQ2_KL": 157, "Q6_0": 133}
TYPE_IDS |= {"IQ1_KT": 158, "IQ2_KT": 153, "IQ3_KT": 154, "IQ4_KT": 155}


def write_gguf(path, tensors, layers=2, architecture="qwen3moe", sizes=None, texts=None, **options):
    """`tensors` maps a name to an array of floats, or to an array of bytes and its type.

    A type that the gguf package lacks is given by its id, and followed by the weights in a row.
    """
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in ({"general.name": "made-up model"} | (texts or {})).items():
        (writer.add_string if isinstance(value, str) else writer.add_array)(key, value)
    writer.add_block_count(layers)
    for key, value in (sizes or {}).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    for name, tensor in tensors.items():
        data, kind, *columns = tensor if isinstance(tensor, tuple) else (tensor, None)
        data = np.ascontiguousarray(data)
        if columns:
            writer.add_tensor(name, data.view(np.int8), (*data.shape[:-1], *columns), kind)
        else:
            writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}*.gguf"))[0]
