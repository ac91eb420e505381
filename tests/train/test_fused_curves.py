"""On real text and with real routing, our kernels move the loss curve less than another seed does."""

from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest

from ranks import train_in_forks

STEPS, WINDOW = 200, 20
MODEL = (
    "model.hidden_size=256", "model.ffn_hidden_size=512", "model.num_layers=3", "model.qk_layernorm=true",
    "model.num_moe_experts=16", "model.moe_router_topk=4", "model.moe_ffn_hidden_size=128",
    "model.first_dense_layers=1", "model.moe_aux_loss_coeff=0.001", "optim.lr=1e-3",
    "seq_length=256", "micro_batch_size=32", "global_batch_size=32", f"steps={STEPS}", "checkpoint.every=0",
)  # fmt: skip


def curve(path, *overrides):
    """Means over a few steps, so that a seed counts for more than the luck of its batches."""
    lines = train_in_forks(path, *MODEL, *overrides)
    losses = [line["loss"] for line in lines]
    return [fmean(losses[start : start + WINDOW]) for start in range(0, STEPS, WINDOW)], lines[-1]["val_loss"]


def gap(one, other):
    return fmean(abs(a - b) for a, b in zip(one, other, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8_cs"])
def test_fused_and_stock_learn_alike(tmp_path, precision):
    runs = {
        "stock": ("kernels=stock", "seed=1"),
        "reseeded": ("kernels=stock", "seed=2"),
        "fused": ("kernels=fused", "seed=1"),
    }
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda name: curve(tmp_path / name, f"precision={precision}", *runs[name]), runs)
        (stock, stock_end), (reseeded, reseeded_end), (fused, fused_end) = results
    print(f"curve gap: fused {gap(fused, stock):.4f}, another seed {gap(reseeded, stock):.4f}")
    print(f"validation: stock {stock_end:.4f}, fused {fused_end:.4f}, another seed {reseeded_end:.4f}")
    assert fused[-1] < 0.7 * fused[0]
    assert gap(fused, stock) < gap(reseeded, stock)
