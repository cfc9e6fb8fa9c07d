"""Compares every op and its gradients with PyTorch's, in every dtype, on inputs that are hard to get right.

The reference is PyTorch in f64 on the same inputs, so that its own 16-bit errors do not count. A difference
fails unless known.py explains it. Usage: compare.py build/bin/run_ops [--device cuda] [OP...]
"""

import argparse
import collections
import dataclasses
import inspect
import pathlib
import subprocess
import sys
import tempfile
import warnings

import torch
from known import explain
from safetensors.torch import load_file, save_file
from twins import TWINS

REALS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OTHERS = [torch.bool, torch.uint8, torch.int32, torch.int64]
SHAPE = (4, 36)


@dataclasses.dataclass
class Difference:
    op: str
    dtype: torch.dtype
    inputs: str  # a key of `inputs_for`
    part: str  # "y", "da", "db", "dc", "dtype", "refused" or "accepted"
    detail: str
    torch_is_right: bool = True  # whether PyTorch, in this dtype, agrees with itself in f64
    result_fits: bool = True  # whether the exact result is finite in this dtype


def inputs_for(dtype):
    """Three inputs for each kind of case. Only the first is extreme, unless the name says "all"."""
    generator = torch.Generator().manual_seed(0)

    def noise():
        return torch.rand(SHAPE, generator=generator, dtype=torch.float64) * 2 - 1

    def among(values):
        return torch.tensor(values, dtype=torch.float64)[
            torch.randint(len(values), SHAPE, generator=generator)
        ]

    cases = {
        "ordinary": [3 * noise() for _ in range(3)],
        "ties": [among([-1, 0, 1, 2]) for _ in range(3)],
        "empty": [noise()[:0] for _ in range(3)],
    }
    if dtype in OTHERS:
        cases = {name: [x.abs() if dtype == torch.uint8 else x for x in xs] for name, xs in cases.items()}
        if dtype != torch.bool:
            info = torch.iinfo(dtype)
            bounds = torch.tensor([info.min, info.max, 1, 0], dtype=dtype)
            cases["bounds"] = [bounds[among([0, 1, 2, 3]).long()], among([1, 2]), among([0, 1])]
    else:
        info = torch.finfo(dtype)
        extremes = {
            "moderate": 30 * noise(),
            "large": info.max**0.6 * noise(),
            "huge": info.max * (0.75 + noise() / 8),
            "small": info.tiny**0.6 * noise(),
            "constant": torch.full(SHAPE, 1234.567, dtype=torch.float64),
            "large constant": torch.full(SHAPE, 0.7 * info.max**0.8, dtype=torch.float64),
            "offset": 100 + noise(),
            "not finite": among([torch.inf, -torch.inf, torch.nan, 0, 1]),
        }
        cases |= {name: [x, noise(), noise()] for name, x in extremes.items()}
        cases["all large"] = [info.max**0.4 * noise() for _ in range(3)]
        cases["all small"] = [info.tiny**0.4 * noise() for _ in range(3)]
        cases["all bounds"] = [among([info.max, -info.max, info.tiny, 0, 1]) for _ in range(3)]
    return {name: [x.to(dtype) for x in xs] for name, xs in cases.items()}


def run_twin(twin, inputs):
    """The result and its gradients, as run_ops names them, or None if PyTorch refuses."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    try:
        y = twin(*inputs[: len(inspect.signature(twin).parameters)])
        results = {"y": y.detach()}
        if y.requires_grad:
            incoming = torch.tensor([1, -0.5, 0.25, 2, -1], dtype=y.dtype)[torch.arange(y.numel()) % 5]
            gradients = torch.autograd.grad(y, inputs, incoming.view(y.shape), allow_unused=True)
            results |= {"d" + name: g for name, g in zip("abc", gradients, strict=True) if g is not None}
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    return results


def disagreement(actual, exact, dtype):
    """The first element of `actual` that is not `exact` up to rounding to `dtype`, in words, or ""."""
    if actual.shape != exact.shape:
        return f"shape {list(actual.shape)} for {list(exact.shape)}"
    if actual.is_floating_point():
        info = torch.finfo(dtype)
        actual, exact = actual.double(), exact.double()
        rounded = exact.to(dtype).double()
        # An element may be the small difference of terms as large as the others.
        largest = rounded.nan_to_num(0, 0, 0).abs().max() if exact.numel() else 0
        steps = 4 if info.bits == 16 else 128
        limit = steps * info.eps * (exact.abs() + largest / 16) + info.tiny
        right = ((actual - exact).abs() <= limit) & exact.isfinite()
        right |= (actual == rounded) | (actual.isnan() & exact.isnan())
    else:
        right = actual == exact
    if right.all():
        return ""
    at = (~right).flatten().nonzero()[0].item()
    return f"{actual.flatten()[at].item():.9g} for {exact.flatten()[at].item():.9g} at {at}"


def differences(op, dtype, kind, inputs, ours):
    same = run_twin(TWINS[op], inputs)
    exact = run_twin(TWINS[op], [x.double() for x in inputs]) if dtype in REALS else same
    if "error" in ours or exact is None:
        if "error" not in ours:
            yield Difference(op, dtype, kind, "accepted", "PyTorch refuses it")
        elif same is not None:
            yield Difference(op, dtype, kind, "refused", bytes(ours["error"].tolist()).decode())
        return
    if same is not None and ours["y"].dtype != same["y"].dtype:
        yield Difference(op, dtype, kind, "dtype", f"{ours['y'].dtype} for {same['y'].dtype}")
    result_fits = bool(exact["y"].to(ours["y"].dtype).isfinite().all())
    for part, expected in exact.items():
        actual = ours.get(part, torch.zeros_like(expected))
        if detail := disagreement(actual, expected, actual.dtype):
            is_right = same is not None and not disagreement(same[part], expected, same[part].dtype)
            yield Difference(op, dtype, kind, part, detail, is_right, result_fits)


def run_lockstep(program, device, cases):
    """For each case, the results on contiguous inputs and on strided ones."""
    with tempfile.TemporaryDirectory() as name:
        given, taken = pathlib.Path(name, "cases"), pathlib.Path(name, "results")
        keyed = {
            f"{op}/{n}/{letter}": x.clone()
            for n, (op, _, _, inputs) in enumerate(cases)
            for letter, x in zip("abc", inputs, strict=True)
        }
        save_file(keyed, given)
        subprocess.run([program, device, given, taken], check=True)
        results = [({}, {}) for _ in cases]
        for key, value in load_file(taken).items():
            _, n, *rest = key.split("/")
            results[int(n)][len(rest) - 1][rest[-1]] = value
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("ops", nargs="*", default=list(TWINS))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    inputs = [(dtype, kind, xs) for dtype in REALS + OTHERS for kind, xs in inputs_for(dtype).items()]
    cases = [(op, *each) for op in arguments.ops for each in inputs]
    reasons = collections.Counter()
    failures = set()
    for case, layouts in zip(cases, run_lockstep(arguments.program, arguments.device, cases), strict=True):
        for ours in layouts:
            for d in differences(*case, ours):
                if reason := explain(d):
                    reasons[reason] += 1
                else:
                    note = "" if d.torch_is_right else " (PyTorch is off too)"
                    failures.add(f"{d.op} of {d.dtype}, {d.inputs}: {d.part}: {d.detail}{note}")
    print(*sorted(failures), sep="\n")
    print(*(f"{count:5} known: {reason}" for reason, count in reasons.most_common()), sep="\n")
    print(
        f"{2 * len(cases)} cases against PyTorch {torch.__version__}: {len(failures)} unexplained differences"
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
