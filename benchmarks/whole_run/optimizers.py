"""Sweep the learning rate of AdamW and of Muon, and plot each at its best.

    python benchmarks/whole_run/optimizers.py data outputs/optimizers [OVERRIDE ...]

`data` is the folder of sources.py. A run that the folder already holds is not trained again.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from pandas import DataFrame

import train

# The first phase of three_sources.yaml, with a cooldown of its own and no ramp.
EXPERIMENT = (
    "experiment=three_sources", "phases=[]", "batch_ramp.start=null", "batch_ramp.tokens=null", "steps=300",
    "optim.schedule=wsd", "optim.min_lr=0", "validation.every=25", "checkpoint.every=0",
    "global_batch_size=32", "micro_batch_size=16",
)  # fmt: skip
NAMES = {"adamw": "AdamW", "muon": "Muon"}


def plot(jobs: DataFrame, image: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    curves, rates = figure.subplots(1, 2)
    for optimizer, name in NAMES.items():
        own = jobs[(jobs.optimizer == optimizer) & (jobs.status == "done")].sort_values("optim.lr")
        best = own.loc[own.val_loss.idxmin()]
        steps = train.load_metrics(best.folder).dropna(subset="val_loss")
        curves.plot(steps.tokens_seen / 1e6, steps.val_loss, label=f"{name}, rate {best['optim.lr']:g}")
        rates.plot(own["optim.lr"], own.val_loss, marker="o")
        if best["optim.lr"] in (own["optim.lr"].min(), own["optim.lr"].max()):
            print(f"The best rate of {name} is at an end of the sweep. Widen --rates.")
    curves.set(xlabel="millions of tokens", ylabel="validation loss")
    rates.set(xlabel="learning rate", ylabel="last validation loss", xscale="log")
    curves.legend(frameon=False)
    figure.savefig(image, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", help="changes to the experiment")
    parser.add_argument("--rates", default="3e-4,1e-3,3e-3,1e-2")
    arguments = parser.parse_args()
    swept = (f"optimizer={','.join(NAMES)}", f"optim.lr={arguments.rates}")
    places = (f"vars.data={arguments.data.resolve()}", f"hydra.sweep.dir={arguments.folder}")
    jobs = train.multirun(
        *EXPERIMENT, *swept, *places, *arguments.overrides, config_dir=Path(__file__).parent
    )
    print(jobs[["optimizer", "optim.lr", "status", "val_loss"]].to_string(index=False))
    plot(jobs, arguments.folder / "optimizers.png")


if __name__ == "__main__":
    main()
