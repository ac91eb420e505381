"""The releases of the GPU libraries that this process has loaded, which need not be those that pip lists."""

import ctypes
import os
import re
import shutil
import sysconfig
from importlib import import_module

Release = tuple[int, ...]


def _unpacked(number: int) -> Release:
    """NCCL, cuBLAS and cuDNN all write 2.30.4 as 23004."""
    return number // 10000, number // 100 % 100, number % 100


def nccl() -> Release:
    """PyTorch reports the release that it was compiled with, and another may be loaded."""
    number = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(number))
    return _unpacked(number.value)


def cublas() -> Release:
    return _unpacked(import_module("transformer_engine_torch").get_cublasLt_version())


def cudnn() -> Release:
    return _unpacked(import_module("transformer_engine_torch").get_cudnn_version())


def cudnn_frontend() -> Release:
    return tuple(map(int, re.findall(r"\d+", import_module("cudnn").__version__)[:3]))


def nvcc() -> str | None:
    """Where NCCL EP looks for its compiler, and then where `make gpu` puts one."""
    if named := os.environ.get("NCCL_EP_JIT_NVCC") or os.environ.get("NVCC"):
        return shutil.which(named)
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    candidates = [f"{toolkit}/bin/nvcc"] if toolkit else []
    candidates += ["nvcc", f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def spelt(release: Release) -> str:
    return ".".join(map(str, release))
