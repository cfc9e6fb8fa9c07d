"""Write sweeps.json: what W&B's `sweeps` package decides, for tests/training/sweep/ to match.

The file was written with sweeps 0.3.0.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from sweeps import RunState, SweepRun, stop_runs
from sweeps.params import HyperParameter

RULES: list[dict[str, Any]] = [
    {"min_iter": 1},
    {"min_iter": 3},
    {"min_iter": 2, "eta": 2},
    {"min_iter": 2, "eta": 2, "strict": False},
    {"min_iter": 1, "eta": 1.5, "strict": True},
    {"max_iter": 27, "s": 2},
    {"max_iter": 12, "s": 9, "eta": 2},
    {"max_iter": 20, "s": 3, "eta": 2.5, "strict": False},
    {"max_iter": 16, "s": 2, "eta": 2, "min_iter": 1},
]
TRIALS = 20
SHAPES = [(1, 1), (2, 5), (0.5, 0.5), (0.05, 3), (40, 0.7), (3000, 9000)]


def curve(draws: random.Random) -> list[int | None]:
    """Small integers make ties, and None stands for NaN."""
    level = draws.randrange(12)
    return [None if draws.random() < 0.05 else level + draws.randrange(8) for _ in range(draws.randrange(15))]


def hyperband(rule: dict[str, Any], goal: str, seed: int) -> dict[str, Any]:
    """Runs trials one after another, and asks the package after each report. A stop of 0 is none."""
    config = {
        "method": "grid",
        "metric": {"name": "loss", "goal": goal},
        "early_terminate": {"type": "hyperband", **rule},
        "parameters": {"x": {"min": 1, "max": TRIALS}},
    }
    draws = random.Random(seed)
    curves = [curve(draws) for _ in range(TRIALS)]
    runs: list[SweepRun] = []
    stops = []
    for values in curves:
        run = SweepRun(name=str(len(runs)), state=RunState.running, history=[])
        runs.append(run)
        stop = 0
        for value in values:
            run.history.append({"loss": float("nan") if value is None else value})
            if stop_runs(config, runs):
                stop = len(run.history)
                break
        run.state = RunState.killed if stop else RunState.finished
        stops.append(stop)
    return {"config": config, "curves": curves, "stops": stops}


def beta(a: float, b: float) -> dict[str, Any]:
    parameter = HyperParameter("x", {"distribution": "beta", "a": a, "b": b})
    return {"a": a, "b": b, "quantiles": [[u, float(parameter.ppf(u))] for u in (0.001, 0.3, 0.5, 0.99)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("sweeps.json"))
    parser.add_argument("--seeds", type=int, default=1, help="sweeps for each rule and goal")
    arguments = parser.parse_args()
    cases = [(rule, goal) for rule in RULES for goal in ("minimize", "maximize")] * arguments.seeds
    sections = {
        "hyperband": [hyperband(rule, goal, seed) for seed, (rule, goal) in enumerate(cases)],
        "beta": [beta(a, b) for a, b in SHAPES],
    }
    text = json.dumps(sections, separators=(",", ":"))
    arguments.out.write_text(text.replace('{"config"', '\n{"config"').replace('{"a"', '\n{"a"') + "\n")


if __name__ == "__main__":
    main()
