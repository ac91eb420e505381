"""Run the Triton kernels on a CPU, in this process, under Triton's interpreter."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from train_kernels import launch

_FLOATS = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}


def _convert(values, source, target, rounding=None):
    """The interpreter's own conversion drops carries. This rounds and saturates as the GPU does."""
    tensor = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8)).view(_FLOATS[source]).float()
    if target.is_fp8():
        tensor = tensor.clamp(-torch.finfo(_FLOATS[target]).max, torch.finfo(_FLOATS[target]).max)
    rounded = tensor.to(_FLOATS[target]).view(torch.uint8).numpy()
    return rounded.view(f"uint{target.primitive_bitwidth}").reshape(values.shape)


def _dot(self, left, right, total, *_):
    left, right = (_convert(x.data, x.dtype.scalar, tl.float32).view(np.float32) for x in (left, right))
    return interpreter.TensorHandle(left @ right + total.data, tl.float32)


def _descriptor_add(self, kind, descriptor, value, indices):
    old = self.create_descriptor_load(descriptor, indices, None, None)
    dtype = old.dtype.scalar
    total = sum(_convert(x.data, dtype, tl.float32).view(np.float32) for x in (old, value))
    total = _convert(total, tl.float32, dtype).view(old.data.dtype)
    self.create_descriptor_store(descriptor, interpreter.TensorHandle(total, dtype), indices)


def _poisoned(allocate):
    """Fresh memory holds NaN, so that reading what no kernel wrote shows in the result."""

    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(float("nan")) if tensor.is_floating_point() else tensor

    return poisoned


def interpret(patch: pytest.MonkeyPatch):
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_for_numpy_2(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def run(kernel, *args, **kwargs):
        with np.errstate(all="ignore"):
            interpreter.InterpretedFunction(kernel.fn).run(*args, **kwargs)

    def call(function, *args, **kwargs):
        # Triton's own functions reach the language through another module, which needs patching too.
        scope = interpreter._patch_lang(function.fn) if function.fn.__module__.startswith("triton") else None
        try:
            return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)
        finally:
            if scope is not None:
                scope.restore()

    patch.setattr(launch, "runs_triton", lambda tensor: True)
    patch.setattr(JITFunction, "run", run)
    patch.setattr(JITFunction, "__call__", call)
    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_for_numpy_2)
    patch.setattr(interpreter, "_convert_float", _convert)
    patch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)
    patch.setattr(interpreter.InterpreterBuilder, "create_descriptor_reduce", _descriptor_add, raising=False)


def poison_fresh_memory(patch: pytest.MonkeyPatch):
    patch.setattr(torch.Tensor, "new_empty", _poisoned(torch.Tensor.new_empty))
    patch.setattr(torch, "empty_like", _poisoned(torch.empty_like))
