"""Matrices that reach the corners of the number formats."""

import torch


def awkward_matrices(rows=64, columns=256, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(rows, columns, generator=generator)

    def powers(low, high, *shape):
        return 2.0 ** torch.randint(low, high, shape, generator=generator)

    patchy, outlier = normal.clone(), normal.clone()
    patchy[:32], patchy[:, 32:64] = 0, 0
    outlier[3, 5] = 3e4  # pushes the other block scales into E4M3's subnormals
    # Every block's scale is a power of two, so values halfway between two elements stay halfway.
    ties = torch.randint(-24, 25, (rows, columns), generator=generator) / 4
    ties[::16], ties[:, ::16], ties[0, 0] = 6, 6, 6 * 448
    # Block maxima at, just under and just over the largest E4M3 value, where the scale steps up.
    edge = normal * 50
    edge[torch.rand(rows, columns, generator=generator) < 0.03] = 448
    edge[::5, ::37], edge[::7, ::41] = -446, 450
    matrices = {
        "normal": normal,
        "zeros": torch.zeros(rows, columns),
        "zero blocks": patchy,
        "outlier": outlier,
        "ties": ties,
        "scale edge": edge,
        "subnormal elements": normal * powers(-24, 1, rows, columns),
        "wide range": normal * powers(-40, 40, rows, 1),
        "huge": normal * 1e37,
        "subnormal inputs": normal * 2.0**-128,
    }
    return {name: matrix.to(device, dtype) for name, matrix in matrices.items()}


def assert_same(actual, expected, name=""):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{name}: {m}")
