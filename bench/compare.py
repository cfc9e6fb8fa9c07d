"""Runs the workloads in Lockstep and in PyTorch, in turns, and prints times, ratios and peak memory."""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import chart

BENCH = Path(__file__).resolve().parent
STEPS = ["mlp_step", "wgan_gp_iteration", "t5_step"]
MODELS = [
    "gpt2_step",
    "gpt2_step_fused",
    "long_context",
    "resnet18_step",
    "resnet50_step",
    "resnet50_step_fused",
]
NAMES = ["update_large", "update_many", *STEPS, *MODELS]
# The updates have no forward to compile, and torch.compile has no second derivative for the gradient penalty.
COMPILABLE = [*MODELS, "t5_step", "mlp_step"]
PARTS = [*NAMES, "precisions", "data_parallel", "scaling"]

Figures = dict[str, float]


class Failed(Exception):
    """A program did not give its figures."""


@dataclass
class Bench:
    programs: Path
    device: str
    threads: int
    rounds: int
    precision: str | None

    def run(self, command: list[str], threads: int | None = None) -> str:
        """In a fresh process, so that neither side's threads or memory disturb the other."""
        count = str(threads or self.threads)
        environment = os.environ | {"OMP_NUM_THREADS": count, "MKL_NUM_THREADS": count}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise Failed(f"{result.stderr}compare.py: '{' '.join(command)}' exited with {result.returncode}")
        # Such as the notice of a fallback.
        sys.stderr.writelines(line for line in result.stderr.splitlines(True) if line.startswith("lockstep:"))
        return result.stdout

    def figures(self, command: list[str], threads: int | None = None) -> Figures:
        """From the last line, since PyTorch's Gloo also prints."""
        figures: Figures = json.loads(self.run(command, threads).splitlines()[-1])
        return figures

    def in_turns(self, commands: list[list[str]], threads: int | None = None) -> list[list[Figures]]:
        """Each command's figures in each round."""
        rounds = [[self.figures(command, threads) for command in commands] for _ in range(self.rounds)]
        return [list(figures) for figures in zip(*rounds, strict=True)]

    def ours(self, name: str, *flags: str) -> list[str]:
        return [str(self.programs / "workloads"), "--name", name, "--device", self.device, *flags]

    def theirs(self, name: str, *flags: str) -> list[str]:
        return [sys.executable, str(BENCH / "pytorch_workloads.py"), name, "--device", self.device, *flags]


def median(rounds: list[Figures], key: str = "ms") -> float:
    return statistics.median(figures[key] for figures in rounds)


def ratio(above: list[Figures], below: list[Figures]) -> str:
    each = [a["ms"] / b["ms"] for a, b in zip(above, below, strict=True)]
    return f"{median(above) / median(below):.2f} ({min(each):.2f} to {max(each):.2f})"


def row(name: str, *cells: str | float) -> None:
    texts = (cell if isinstance(cell, str) else f"{cell:.5g}" for cell in cells)
    print(
        f"{name:<18}" + "".join(f"{text:>14}" if len(text) < 14 else f"  {text}" for text in texts),
        flush=True,
    )


def compare_workload(bench: Bench, name: str, compiled: bool) -> list[float]:
    """Prints a row, and returns the ratio in each round."""
    both = ["--precision", bench.precision] if bench.precision else []
    their_command = bench.theirs(name, *both, *(["--compile"] if compiled else []))
    ours, theirs = bench.in_turns([bench.ours(name, *both), their_command])
    their_peak = theirs[0].get("mib") or bench.figures([*their_command, "--memory"])["mib"]
    resident = (median(side, "resident_mib") for side in (ours, theirs))
    fallbacks = [f"{median(ours, 'fallbacks'):.0f} fallbacks"] if "fallbacks" in ours[0] else []
    row(
        name,
        median(ours),
        median(theirs),
        median(ours, "mib"),
        their_peak,
        *resident,
        ratio(theirs, ours),
        *fallbacks,
    )
    return [a["ms"] / b["ms"] for a, b in zip(theirs, ours, strict=True)]


def compare_workloads(bench: Bench, names: list[str], compiled: bool) -> dict[str, list[float]]:
    """Returns the ratios of those that ran. One that fails, as for lack of memory, stops no other."""
    ratios = {}
    row("", "time, ms", "", "tensors, MiB", "", "resident, MiB")
    row("workload", *3 * ("Lockstep", "torch.compile" if compiled else "PyTorch"), "ratio of times (range)")
    for name in names:
        try:
            ratios[name] = compare_workload(bench, name, compiled)
        except Failed as failure:
            print(failure, file=sys.stderr)
            row(name, "failed")
    return ratios


def compare_precisions(bench: Bench) -> None:
    row("Lockstep alone", "fp16 time over fp32", "bf16 time over fp32")
    for name in STEPS:
        full, *halves = bench.in_turns([bench.ours(name, "--precision", p) for p in ("fp32", "fp16", "bf16")])
        row(name, *(ratio(half, full) for half in halves))


def compare_data_parallel(bench: Bench) -> None:
    launch = [str(bench.programs / "lockstep-run"), "-n", "2", "--"]
    ours, theirs = bench.in_turns(
        [
            [*launch, str(bench.programs / "data_parallel_step")],
            [*launch, sys.executable, str(BENCH / "pytorch_data_parallel.py")],
        ],
        threads=1,
    )
    row("2 CPU ranks", "Lockstep ms", "DDP ms", "agreement %", "grad copies", "ratio of times (range)")
    agreement = 100 * median(ours, "agreements_ms") / median(ours)
    copies = median(ours, "backward_peak_over_parameters")
    row(
        "data_parallel",
        median(ours),
        median(theirs),
        f"{agreement:.2f}",
        f"{copies:.2f}",
        ratio(theirs, ours),
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument(
        "--compile", action="store_true", help=f"against torch.compile: {', '.join(COMPILABLE)}"
    )
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="by default bf16 on a GPU, else fp32")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each side takes")
    parser.add_argument("--programs", type=Path, default=BENCH.parent / "build/bin", metavar="DIR")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios; needs matplotlib")
    args = parser.parse_args()
    choices = COMPILABLE if args.compile else PARTS
    # At a CPU's speed, ResNet-50 would only repeat what ResNet-18 shows.
    parts = args.parts or [part for part in choices if "resnet50" not in part or args.device != "cpu"]
    for part in parts:
        if part not in choices:
            parser.error(f"unknown part '{part}'; choose from {', '.join(choices)}")
    if not (args.programs / "workloads").is_file():
        parser.error(f"there is no {args.programs / 'workloads'}; run: cmake --build build --target bench")
    for package in ["torch", "matplotlib"] if args.chart else ["torch"]:
        if importlib.util.find_spec(package) is None:
            parser.error(f"{sys.executable} has no {package}; run: pip install {package}")

    bench = Bench(args.programs.resolve(), args.device, args.threads, args.rounds, args.precision)
    print(f"{bench.device}, {bench.threads} threads, medians of {bench.rounds} rounds")
    names = [part for part in parts if part in NAMES]
    ratios = compare_workloads(bench, names, args.compile) if names else {}
    if args.chart and ratios:
        chart.draw(ratios, f"{bench.device.upper()}, {bench.threads} threads", args.chart)
    if "precisions" in parts:
        compare_precisions(bench)
    if "data_parallel" in parts:
        compare_data_parallel(bench)
    if "scaling" in parts:
        print(bench.run([str(bench.programs / "scaling"), "--device", bench.device]), end="")
    if failed := [name for name in names if name not in ratios]:
        raise Failed(f"compare.py: no figures for {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(str(error))
