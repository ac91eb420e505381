"""What Megatron compiles its small C++ extensions with, once a job is running."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from train.checks import releases


def _compiler() -> str:
    return os.environ.get("CXX", "c++")


def _toolkit() -> str | None:
    """Where PyTorch looks for one, but for that of pip, which comes before /usr/local/cuda."""
    compiler = releases.nvcc()
    beside_nvcc = compiler and str(Path(compiler).parents[1])
    return os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or beside_nvcc


def _appended(name: str, folder: str | Path) -> dict[str, str]:
    return {name: os.pathsep.join(filter(None, (os.environ.get(name), str(folder))))}


def environment(with_cuda: bool) -> dict[str, str]:
    """Variables under which PyTorch also finds what pip has installed, active environment or not."""
    variables = _appended("PATH", sysconfig.get_path("scripts"))
    if with_cuda:
        nccl = Path(sysconfig.get_path("purelib"), "nvidia/nccl")
        variables |= _appended("CPATH", nccl / "include") | _appended("LIBRARY_PATH", nccl / "lib")
        if toolkit := _toolkit():
            variables["CUDA_HOME"] = toolkit
    return variables


def missing_tool() -> str | None:
    lacking = [tool for tool in ("ninja", _compiler().split()[0]) if not shutil.which(tool)]
    return f"{lacking[0]} is not on the PATH" if lacking else None


def link_error(library: str) -> str | None:
    """Why an extension with CUDA's runtime and this library would not build. It tries an empty one."""
    if missing := missing_tool():
        return missing
    toolkit = _toolkit() or "/usr/local/cuda"
    folders = [f"-I{toolkit}/include", f"-L{toolkit}/lib64", f"-L{toolkit}/lib"]
    linked = ["-lcudart", f"-l{library}"]
    command = [*_compiler().split(), "-shared", "-x", "c++", "-", "-o", os.devnull, *folders, *linked]
    source = f"#include <cuda_runtime.h>\n#include <{library}.h>\n"
    built = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    causes = (line for line in built.stderr.splitlines() if "error" in line or "cannot find" in line)
    return next(causes, built.stderr) if built.returncode else None
