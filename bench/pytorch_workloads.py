"""Prints the time or the memory of PyTorch's fastest form of a workload in workloads.cc, as JSON."""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from pytorch_gpt2 import Config, Gpt2
from pytorch_resnet import CLASSES, ResNet, resnet18, resnet50
from pytorch_t5 import VOCABULARY, T5Small
from pytorch_wgan import Trainer

Run = Callable[[], None]


@dataclass
class Setup:
    device: torch.device
    bf16: bool
    compiled: bool


def median_ms(device: torch.device, run: Run, warm_up: int, timed: int) -> float:
    def milliseconds() -> float:
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return 1000 * (time.perf_counter() - start)

    times = [milliseconds() for _ in range(warm_up + timed)]
    return statistics.median(times[warm_up:])


def update(device: torch.device, shapes: list[tuple[int, ...]]) -> Run:
    params = [nn.Parameter(0.02 * torch.randn(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = 5e-3 * torch.randn_like(param)
    weights = [param.detach() for param in params]
    halves = [weight.half() for weight in weights]
    optimizer = torch.optim.AdamW(params, fused=True)
    # Unscaling works in place, so any scale but 1 would shrink these gradients into slow denormals.
    # It makes the same pass over them whatever the scale.
    scaler = torch.amp.GradScaler(device.type, init_scale=1.0, growth_interval=2**30)
    scaler.scale(torch.ones((), device=device))

    def run() -> None:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        torch._foreach_copy_(halves, weights)

    return run


def update_large(setup: Setup) -> Run:
    width = 768
    gpt2: list[tuple[int, ...]] = [(50257, width), (1024, width), (width,), (width,)]
    for _ in range(12):
        gpt2 += [(width,)] * 4
        for weight in (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width):
            gpt2 += [weight, weight[1:]]
    return update(setup.device, gpt2)


def update_many(setup: Setup) -> Run:
    return update(setup.device, [(1024,)] * 1000)


def train(setup: Setup, model: nn.Module, loss: Callable[[], Tensor]) -> Run:
    """Trains `model` on the same batch again and again."""
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, fused=True)
    if setup.compiled:
        loss = torch.compile(loss)

    def run() -> None:
        optimizer.zero_grad()
        with torch.autocast(setup.device.type, torch.bfloat16, enabled=setup.bf16):
            value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return run


def mlp_step(setup: Setup) -> Run:
    model = nn.Sequential(nn.Linear(100, 10), nn.ReLU(), nn.Linear(10, 1)).to(setup.device)
    inputs = torch.randn(32, 100, device=setup.device)
    target = torch.randn(32, 1, device=setup.device)
    return train(setup, model, lambda: nn.functional.mse_loss(model(inputs), target))


def wgan_gp_iteration(setup: Setup) -> Run:
    trainer = Trainer(torch.randint(256, (1024, 28, 28), dtype=torch.uint8, device=setup.device), setup.bf16)
    return trainer.iterate


def t5_step(setup: Setup) -> Run:
    model = T5Small().to(setup.device)
    source = torch.randint(2, VOCABULARY, (8, 64), device=setup.device)
    labels = torch.randint(2, VOCABULARY, (8, 32), device=setup.device)
    return train(setup, model, lambda: model(source, labels))


def train_gpt2(setup: Setup, config: Config, batch: int) -> Run:
    model = Gpt2(config).to(setup.device)
    ids, targets = (
        torch.randint(config.vocabulary, (batch, config.context), device=setup.device) for _ in range(2)
    )
    return train(setup, model, lambda: model(ids, targets))


def gpt2_step(setup: Setup) -> Run:
    return train_gpt2(setup, Config(), 16 if setup.device.type == "cuda" else 1)


def long_context(setup: Setup) -> Run:
    batch, context = (4, 16384) if setup.device.type == "cuda" else (1, 4096)
    return train_gpt2(setup, Config(vocabulary=256, context=context, layers=4, heads=4, width=256), batch)


def train_resnet(setup: Setup, model: ResNet) -> Run:
    model.to(setup.device, memory_format=torch.channels_last)
    batch = 256 if setup.device.type == "cuda" else 16
    images = torch.randn(batch, 3, 224, 224, device=setup.device).to(memory_format=torch.channels_last)
    labels = torch.randint(CLASSES, (batch,), device=setup.device)
    return train(setup, model, lambda: nn.functional.cross_entropy(model(images), labels))


# With the numbers of warm-up and timed runs.
WORKLOADS: dict[str, tuple[Callable[[Setup], Run], int, int]] = {
    "update_large": (update_large, 3, 15),
    "update_many": (update_many, 20, 101),
    "mlp_step": (mlp_step, 100, 2001),
    "wgan_gp_iteration": (wgan_gp_iteration, 3, 9),
    "t5_step": (t5_step, 2, 7),
    "gpt2_step": (gpt2_step, 2, 5),
    "gpt2_step_fused": (gpt2_step, 2, 5),  # torch.compile does its own fusing
    "long_context": (long_context, 2, 5),
    "resnet18_step": (lambda setup: train_resnet(setup, resnet18()), 2, 5),
    "resnet50_step": (lambda setup: train_resnet(setup, resnet50()), 2, 5),
    "resnet50_step_fused": (lambda setup: train_resnet(setup, resnet50()), 2, 5),
}


def status_mib(name: str) -> float:
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(name) + 1]) / 1024


def time_and_growth(name: str, setup: Setup) -> dict[str, float]:
    """On a GPU also the peak of tensors, which its allocator counts at no cost."""
    start, warm_up, timed = WORKLOADS[name]
    # A first optimizer imports much of PyTorch, which is not the workload's memory.
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    resident = status_mib("VmRSS:")
    milliseconds = median_ms(setup.device, start(setup), warm_up, timed)
    figures = {"ms": milliseconds, "resident_mib": status_mib("VmHWM:") - resident}
    if setup.device.type == "cuda":
        figures["mib"] = torch.cuda.max_memory_allocated(setup.device) / 2**20
    return figures


def peak_mib(name: str, setup: Setup) -> float:
    """The most that tensors held at once, over the set-up and two runs."""
    if setup.device.type == "cuda":
        return time_and_growth(name, setup)["mib"]
    # The CPU's allocator keeps no statistics, but tells the profiler of every call.
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        median_ms(setup.device, WORKLOADS[name][0](setup), 1, 1)
    calls = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    calls.sort(key=lambda event: event.start_ns())
    return float(max(itertools.accumulate(event.nbytes() for event in calls))) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS, metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--memory", action="store_true", help="print the peak of tensors' MiB instead")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="by default bf16 on a GPU, else fp32")
    parser.add_argument("--compile", action="store_true", help="put forward and backward under torch.compile")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # so that fp32 is true fp32 on both sides
    device = torch.device(args.device)
    bf16 = args.precision == "bf16" if args.precision else device.type == "cuda"
    setup = Setup(device, bf16, args.compile)
    print(
        json.dumps({"mib": peak_mib(args.name, setup)} if args.memory else time_and_growth(args.name, setup))
    )


if __name__ == "__main__":
    main()
