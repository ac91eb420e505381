"""Train one small model on real text in BF16, FP8, MXFP8 and NVFP4, and plot the four loss curves.

    python benchmarks/precision_curves.py outputs/precision

A precision that already has its result in the folder is not trained again.
"""

import argparse
import json
import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import train

EXPERIMENT = (
    "model=small", "model.num_layers=6", "model.hidden_size=384", "model.ffn_hidden_size=1024",
    "model.num_attention_heads=6", "seq_length=512", "micro_batch_size=16", "global_batch_size=16",
    "steps=300", "data.workers=0", "optim.lr=1.5e-3", "validation.every=300", "kernels=stock", "graphs=none",
    "checkpoint.every=0",
)  # fmt: skip
PRECISIONS = {
    "bf16": ("BF16", []),
    "fp8_cs": ("FP8, current scaling", []),
    "fp8_mx": ("MXFP8", ["precision.emulate=true"]),
    "nvfp4": ("NVFP4", ["precision.emulate=true"]),
}
SMOOTHING = 25


def result_of(folder: Path) -> dict:
    path = folder / "result.json"
    return json.loads(path.read_text()) if path.exists() else {"status": "missing"}


def plot(folder: Path, image: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    losses = {
        p: pd.read_json(folder / p / "metrics.jsonl", lines=True).set_index("step").loss for p in PRECISIONS
    }
    smooth = pd.DataFrame(losses).rolling(SMOOTHING, center=True).mean()
    for (precision, (name, _)), color in zip(PRECISIONS.items(), ("0.2", "C0", "C2", "C1"), strict=True):
        result = result_of(folder / precision)
        label = name + "".join(f" ({label})" for label in result["labels"])
        curves.plot(smooth[precision], color=color, label=label, linewidth=1.2)
        gaps.plot(100 * (smooth[precision] / smooth.bf16 - 1), color=color, linewidth=1.2)
        last = losses[precision].tail(50).mean()
        print(f"{label:24} last 50 steps {last:.4f}  validation {result['val_loss']:.4f}")
    curves.set(xlabel="step", ylabel=f"training loss, mean of {SMOOTHING} steps")
    gaps.set(xlabel="step", ylabel="loss above BF16, %")
    curves.legend(frameon=False)
    figure.savefig(image, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", help="changes to the experiment")
    arguments = parser.parse_args()
    for precision, (_, own) in PRECISIONS.items():
        folder = arguments.folder / precision
        chosen = [f"precision={precision}", *own, *arguments.overrides, f"hydra.run.dir='{folder}'"]
        if result_of(folder)["status"] != "done" and not train.run(train.compose(*EXPERIMENT, *chosen)).ok:
            sys.exit(1)
    plot(arguments.folder, arguments.folder / "precision.png")


if __name__ == "__main__":
    main()
