"""Write the results of transformers' Adafactor that tests/optim/rules/adafactor_test.cc must match.

Everything is computed in float64, from inputs that float32 holds exactly.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.optimization import Adafactor

SHAPES = [(), (5,), (3, 4), (2, 10, 3), (2, 2, 1, 3)]
STEPS = 8
GIVEN: dict[str, Any] = {"lr": 0.05, "relative_step": False}
CASES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "small_gradients": {},
    "clipped": {},
    "warmup": {"warmup_init": True},
    "weight_decay": {"weight_decay": 0.5},
    "unscaled": GIVEN | {"scale_parameter": False},
    "groups": GIVEN,
    "options": GIVEN
    | {"eps": (0.01, 1.0), "clip_threshold": 0.7, "decay_rate": -0.5, "beta1": 0.8, "weight_decay": 0.1},
}


def sample(*shape: int) -> Tensor:
    """Return multiples of 1/64 in [-2, 2]."""
    return torch.randint(-128, 129, shape) / 64


def run(name: str, weights: list[Tensor], gradients: list[Tensor]) -> dict[str, Tensor]:
    params = [weight.clone().requires_grad_() for weight in weights]
    groups: list[dict[str, Any]] = [{"params": params[:3]}, {"params": params[3:]}]
    if name == "groups":
        groups[1] |= {"lr": 0.2, "weight_decay": 0.3}
    optimizer = Adafactor(groups, **CASES[name])
    # The squares of these are near eps[0].
    scale = 2.0**-50 if name == "small_gradients" else 1.0
    for step in range(STEPS):
        for i, param in enumerate(params):
            # One parameter misses every other step, and so has a count of its own.
            param.grad = None if i == 2 and step % 2 == 1 else gradients[i][step] * scale
        if name == "clipped":
            torch.nn.utils.clip_grad_norm_(params, 12.0)
        optimizer.step()
    result = {}
    for i, param in enumerate(params):
        result[f"{name}.weight.{i}"] = param.detach()
        for key, value in optimizer.state[param].items():
            if key.startswith("exp_avg"):
                result[f"{name}.state.{i}.{key}"] = value
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).with_suffix(".safetensors")
    parser.add_argument("--out", type=Path, default=default, help="the file to write")
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    weights = [sample(*shape) for shape in SHAPES]
    weights[1].zero_()  # as a bias starts, so that eps[1] sets its scale
    # A gradient that jumps makes an update that clip_threshold cuts.
    sizes = torch.tensor([1, 1, 0.25, 4, 1, 0.5, 8, 1])
    gradients = [sample(STEPS, *shape) * sizes.view(-1, *[1] * len(shape)) for shape in SHAPES]
    tensors = {f"weight.{i}": weight for i, weight in enumerate(weights)}
    tensors |= {f"gradients.{i}": gradient for i, gradient in enumerate(gradients)}
    for name in CASES:
        tensors |= run(name, weights, gradients)
    save_file(tensors, arguments.out)


if __name__ == "__main__":
    main()
