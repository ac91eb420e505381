"""Megatron's C++ extensions build with what pip has installed, or the node says what is lacking."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from train.checks import releases, toolchain


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Empty libraries and headers, laid out and named as in NVIDIA's wheels."""
    for package, library, header in (("cu13", "cudart.so.13", "cuda_runtime"), ("nccl", "nccl.so.2", "nccl")):
        root = tmp_path / "lib/nvidia" / package
        for folder in ("bin", "include", "lib"):
            (root / folder).mkdir(parents=True)
        (root / "include" / f"{header}.h").touch()
        subprocess.run(
            ["c++", "-shared", "-x", "c++", os.devnull, "-o", root / f"lib/lib{library}"], check=True
        )
    for name in ("CUDA_HOME", "CUDA_PATH", "CPATH", "LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    paths = {"purelib": str(tmp_path / "lib"), "scripts": str(Path(sys.executable).parent)}
    monkeypatch.setattr(toolchain.sysconfig, "get_path", paths.get)
    monkeypatch.setattr(releases, "nvcc", lambda: str(tmp_path / "lib/nvidia/cu13/bin/nvcc"))


def apply(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_the_wheels_serve_as_a_toolkit_once_their_libraries_have_plain_names(site, monkeypatch):
    apply(toolchain.environment(with_cuda=True), monkeypatch)
    monkeypatch.setenv("CXX", "c++ -Wl,-nostdlib")  # So that this machine's own toolkit is not found.
    assert "absent.h" in toolchain.link_error("absent")
    assert "-lcudart" in toolchain.link_error("nccl")

    runpy.run_path(str(Path(__file__).parents[3] / "scripts/link-cuda-libraries.py"))

    assert toolchain.link_error("nccl") is None


def test_a_toolkit_that_the_user_names_is_kept(site, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/opt/cuda")

    assert toolchain.environment(with_cuda=True)["CUDA_HOME"] == "/opt/cuda"
    assert toolchain.environment(with_cuda=False).keys() == {"PATH"}


def test_ninja_is_found_in_an_environment_that_is_not_active(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", shutil.which("c++"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert toolchain.missing_tool() == "ninja is not on the PATH"

    apply(toolchain.environment(with_cuda=False), monkeypatch)

    assert toolchain.missing_tool() is None
