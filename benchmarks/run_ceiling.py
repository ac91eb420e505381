"""Print the TFLOP/s that cuBLAS sustains on 8192-cubed products of random numbers, as JSON."""

import json
import time
from collections.abc import Callable

import torch

SIZE, SECONDS = 8192, 1.5


def sustained(multiply: Callable[[], object]) -> float:
    """The first of two spells only lets the card settle at its power limit."""
    for _ in range(2):
        started, products = time.perf_counter(), 0
        while time.perf_counter() - started < SECONDS:
            for _ in range(50):
                multiply()
            torch.cuda.synchronize()
            products += 50
    return 2 * SIZE**3 * products / (time.perf_counter() - started) / 1e12


if __name__ == "__main__":
    left, right = torch.randn(2, SIZE, SIZE, dtype=torch.bfloat16, device="cuda")
    left8, right8, one = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn), left.new_ones(1).float()
    rates = {
        "bf16": sustained(lambda: left @ right.T),
        "fp8": sustained(
            lambda: torch._scaled_mm(left8, right8.T, one, one, out_dtype=left.dtype, use_fast_accum=True)
        ),
    }
    print(json.dumps(rates))
