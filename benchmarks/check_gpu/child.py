"""The process of one part: child MODULE FINDINGS_FILE SECONDS IS_TINY"""

import faulthandler
import importlib
import os
import sys
import traceback
from pathlib import Path

from check_gpu import findings


def main(module: str, path: str, seconds: str, is_tiny: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(seconds) - 2, 1))  # so that the log says where it hung
    try:
        from check_gpu.sizes import FULL, TINY
        from moe_plugin.backends.cuda.backend import CudaBackend

        for finding in importlib.import_module(module).run(CudaBackend.open(), TINY if int(is_tiny) else FULL):
            print(finding)
            findings.append(Path(path), finding)
    except Exception as error:
        traceback.print_exc()
        findings.append(Path(path), findings.Problem(f"{type(error).__name__}: {error}"))
    os._exit(0)  # an orderly end would wait for the GPU, which may be stuck


if __name__ == "__main__":
    main(*sys.argv[1:])
