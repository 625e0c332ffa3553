"""Kivinen and Warmuth's experiment (1997): EG± against GD when few of many inputs matter.

The inputs are ±1, and the label is the sum of the first three. Each of 30 seeds is one target.

    python examples/kivinen_warmuth.py kivinen-warmuth.png
"""

import sys

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure

import snowglm

SEEDS, RELEVANT = 30, 3
STEPS, INPUTS = (1, 10, 25, 50, 75, 100, 150, 200, 250, 300), (10, 25, 50, 100, 200, 400)


def total_loss(rule: str, inputs: int = 100, steps: int = 300) -> float:
    """The squared errors of a run, each taken before its update. The mean over the seeds."""
    x = np.random.default_rng(0).choice([-1.0, 1.0], (steps * SEEDS, inputs))
    features = {f"x{at}": column for at, column in enumerate(x.T)}
    table = pa.table({"seed": np.arange(len(x)) % SEEDS, "y": x[:, :RELEVANT].sum(1), **features})
    rates = {
        "gd": {"rate": 1 / inputs},
        "egd-pm": {"rate": 1 / (2 * RELEVANT**2), "total_weight": RELEVANT},
    }
    data = {"train": table, "target": "seed", "label": "y", "numeric": list(features)}
    learner = {"rule": rule, "intercept": False, **rates[rule]}
    return steps * snowglm.train({"data": data, "learner": learner}).metrics["train"]["rmse"] ** 2


def main(path: str) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    by_step, by_inputs = figure.subplots(1, 2)
    for rule, name in ("gd", "GD"), ("egd-pm", "EG±"):
        losses = [total_loss(rule, steps=steps) for steps in STEPS]
        by_step.plot(STEPS, losses, marker=".", label=name)
        by_inputs.plot(INPUTS, [total_loss(rule, n, 4 * max(INPUTS)) for n in INPUTS], marker=".")
        print(f"{name}: total squared loss {losses[-1]:.0f}")
    by_step.set(title="3 of 100 inputs matter", xlabel="Examples", ylabel="Total squared loss")
    by_inputs.set(title=f"After {4 * max(INPUTS):,} examples", xlabel="Inputs, of which 3 matter")
    by_step.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "kivinen-warmuth.png")
