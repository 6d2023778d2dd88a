"""Explains why an nvcc could not compile, from what it printed."""

import re

PIP_COMMAND = "pip install 'cuda-toolkit[nvcc,cudart,cccl]==13.0.*'"

# A pattern in nvcc's output, and the cause and remedy that it stands for. The first that matches is taken.
_CAUSES = {
    "unsupported (GNU|clang) version|UNSUPPORTED COMPILER|not supported with the configured host compiler": (
        "This nvcc does not support the C++ compiler's version. Point CXX at a compiler that it supports, or CUDACXX "
        "at another nvcc."
    ),
    "Failed to preprocess host compiler properties": (
        "It could not run its C++ compiler, which is gcc unless CXX is set. Install g++, or point CXX at a compiler."
    ),
    r"(cuda_\w+\.h|crt/\w+\.h|nv/target)\W+(No such file|file not found)|(cicc|ptxas|cudafe\+\+): .*not found": (
        f"Part of this CUDA toolkit is missing. Install all of it ({PIP_COMMAND} will do), or point CUDACXX at "
        "another nvcc."
    ),
    r"Unsupported \.version|CUDA compiler and CUDA toolkit headers are incompatible": (
        f"The parts of this CUDA toolkit are of different releases. Install one release ({PIP_COMMAND} will do), or "
        "point CUDACXX at another nvcc."
    ),
    r"/(bits|sys)/[\w.-]+\(\d+\): error|/include/c\+\+/\S+\(\d+\): error": (
        "This nvcc cannot read the system's C or C++ headers, which are probably newer than it is. Install a newer "
        "CUDA release, and point CUDACXX at its nvcc."
    ),
}
_OTHER_CAUSE = "Point CUDACXX at another nvcc, and report this error."
_MOST_LINES = 5
_MOST_COLUMNS = 300


def explain(printed: str) -> str:
    """Return nvcc's first errors, and then a line with their cause and a remedy."""
    lines = printed.splitlines()
    errors = [line for line in lines if re.search("error|fatal", line)] or lines
    quoted = [f"  {line[:_MOST_COLUMNS]}" for line in errors[:_MOST_LINES]]
    cause = next((text for pattern, text in _CAUSES.items() if re.search(pattern, printed)), _OTHER_CAUSE)
    return "\n".join([*quoted, cause])
