"""Write the PyTorch results that the tests of layers, losses and optimizers must match.

Everything is computed in float64, from inputs that float32 holds exactly.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

sys.path.append(str(Path(__file__).parents[2] / "bench"))
from pytorch_gpt2 import Config, Gpt2

Case = dict[str, Tensor]
MakeOptimizer = Callable[[list[Tensor]], optim.Optimizer]


def sample(*shape: int) -> Tensor:
    """Return multiples of 1/64 in [-2, 2]."""
    return torch.randint(-128, 129, shape) / 64


def positive(*shape: int) -> Tensor:
    """Return multiples of 1/64 in (0, 1]."""
    return torch.randint(1, 65, shape) / 64


def snapshot(prefix: str, tensors: Case) -> Case:
    return {prefix + name: value.detach().clone() for name, value in tensors.items()}


def randomise(module: nn.Module) -> None:
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            draw = positive if name.endswith("running_var") else sample
            value.copy_(draw(*value.shape))


def layer_case(layer: nn.Module, x: Tensor) -> Case:
    """Run one forward and backward pass in training mode, then a forward pass in eval mode."""
    randomise(layer)
    case = snapshot("state.", layer.state_dict())
    y = layer(x.requires_grad_(x.is_floating_point()))
    seed = sample(*y.shape)
    y.backward(seed)
    case |= {"x": x, "y": y, "seed": seed}
    if x.grad is not None:
        case["dx"] = x.grad
    case |= {f"grad.{name}": p.grad for name, p in layer.named_parameters()}
    buffers = dict(layer.named_buffers())
    if buffers:
        case |= snapshot("after.", buffers) | {"eval": layer.eval()(x)}
    return case


def layer_cases() -> dict[str, Case]:
    layers = {
        "linear": (nn.Linear(3, 4), sample(2, 2, 3)),
        "linear_without_bias": (nn.Linear(3, 2, bias=False), sample(2, 3)),
        "conv2d": (nn.Conv2d(2, 3, 3), sample(2, 2, 4, 3)),
        "conv2d_options": (
            nn.Conv2d(4, 2, (2, 3), (2, 1), (1, 2), (1, 2), groups=2, bias=False),
            sample(1, 4, 3, 3),
        ),
        "conv_transpose2d": (nn.ConvTranspose2d(2, 1, 4, 2, 1), sample(2, 2, 2, 2)),
        "conv_transpose2d_options": (
            nn.ConvTranspose2d(2, 4, 2, (2, 1), (1, 0), (1, 0), 2, False, (1, 2)),
            sample(1, 2, 2, 2),
        ),
        "batch_norm1d": (nn.BatchNorm1d(3), sample(4, 3)),
        "batch_norm1d_options": (
            nn.BatchNorm1d(2, eps=0.125, momentum=0.25, affine=False),
            sample(2, 2, 3),
        ),
        "batch_norm2d": (nn.BatchNorm2d(2), sample(2, 2, 2, 3)),
        "batch_norm2d_untracked": (
            nn.BatchNorm2d(2, track_running_stats=False),
            sample(2, 2, 2, 2),
        ),
        "group_norm": (nn.GroupNorm(2, 4), sample(2, 4, 3)),
        "group_norm_options": (nn.GroupNorm(1, 2, 0.125, False), sample(2, 2, 3)),
        "layer_norm": (nn.LayerNorm([2, 3]), sample(2, 2, 3)),
        "layer_norm_options": (nn.LayerNorm(4, 0.125, bias=False), sample(2, 4)),
        "embedding": (nn.Embedding(4, 3, 2), torch.tensor([[0, 2, 3], [3, 3, 0]])),
        "max_pool2d": (nn.MaxPool2d(2), sample(1, 2, 5, 4)),
        "max_pool2d_options": (nn.MaxPool2d((3, 2), 1, 1, (1, 2)), sample(1, 1, 4, 5)),
        "avg_pool2d": (nn.AvgPool2d(2), sample(1, 2, 5, 4)),
        "avg_pool2d_options": (nn.AvgPool2d(3, (2, 1), 1), sample(1, 1, 5, 4)),
        "relu": (nn.ReLU(), sample(7)),
        "leaky_relu": (nn.LeakyReLU(), sample(7)),
        "gelu": (nn.GELU(), sample(7)),
        "silu": (nn.SiLU(), sample(7)),
        "sigmoid": (nn.Sigmoid(), sample(7)),
        "tanh": (nn.Tanh(), sample(7)),
        "sequential": (
            nn.Sequential(
                nn.Conv2d(1, 2, 2, bias=False),
                nn.BatchNorm2d(2),
                nn.LeakyReLU(0.2),
                nn.Flatten(),
                nn.Linear(8, 2),
            ),
            sample(2, 1, 3, 3),
        ),
    }
    return {name: layer_case(layer, x) for name, (layer, x) in layers.items()}


def loss_case(loss: Callable[..., Tensor], x: Tensor, target: Tensor, **options: Tensor | float) -> Case:
    """Record the loss, and the gradient of its sum, under each reduction."""
    case = {"x": x.requires_grad_(), "target": target}
    case |= {name: v for name, v in options.items() if isinstance(v, Tensor)}
    for reduction in ("none", "mean", "sum"):
        value = loss(x, target, reduction=reduction, **options)
        case[f"{reduction}.loss"] = value
        (case[f"{reduction}.dx"],) = torch.autograd.grad(value.sum(), x)
    return case


def loss_cases() -> dict[str, Case]:
    entropy = partial(loss_case, functional.cross_entropy)
    binary = partial(loss_case, functional.binary_cross_entropy_with_logits)
    labels = torch.tensor([2, 0, -100, 1])
    shares = torch.tensor([[0.25, 0.25, 0.5], [0, 0.875, 0.125]])
    return {
        "mse": loss_case(functional.mse_loss, sample(2, 3), sample(2, 3)),
        "cross_entropy": entropy(sample(4, 3), labels),
        "cross_entropy_unbatched": entropy(sample(3), torch.tensor(1)),
        "cross_entropy_weighted": entropy(sample(4, 3), labels, weight=positive(3)),
        "cross_entropy_smoothed": entropy(sample(4, 3), labels, label_smoothing=0.25),
        "cross_entropy_spatial": entropy(
            sample(2, 3, 2),
            torch.tensor([[0, 1], [2, 2]]),
            weight=positive(3),
            ignore_index=1,
            label_smoothing=0.25,
        ),
        "cross_entropy_probabilities": entropy(sample(2, 3), shares),
        "cross_entropy_probabilities_options": entropy(
            sample(2, 3), shares, weight=positive(3), label_smoothing=0.25
        ),
        "bce": binary(sample(2, 3), positive(2, 3)),
        "bce_weighted": binary(
            sample(2, 3),
            positive(2, 3),
            weight=positive(2, 1),
            pos_weight=4 * positive(3),
        ),
    }


def optimizer_case(inputs: Case, make: MakeOptimizer, max_norm: float) -> Case:
    params = [inputs[name].clone().requires_grad_() for name in ("a", "b")]
    optimizer = make(params)
    norms = []
    for gradients in zip(inputs["a_gradients"], inputs["b_gradients"], strict=True):
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient.clone()
        norms.append(nn.utils.clip_grad_norm_(params, max_norm))
        optimizer.step()
    return {"a": params[0], "b": params[1], "norms": torch.stack(norms)}


def grouped_adamw(params: list[Tensor]) -> optim.Optimizer:
    own = {"lr": 0.3, "betas": (0.5, 0.75), "eps": 0.01, "weight_decay": 0}
    return optim.AdamW([{"params": params[:1]}, {"params": params[1:]} | own], lr=0.1)


def grouped_sgd(params: list[Tensor]) -> optim.Optimizer:
    own = {"lr": 0.3, "momentum": 0.5, "weight_decay": 0.1}
    return optim.SGD([{"params": params[:1]}, {"params": params[1:]} | own], lr=0.1)


def optimizer_cases() -> dict[str, Case]:
    inputs = {
        "a": sample(2, 3),
        "b": sample(5),
        "a_gradients": sample(6, 2, 3),
        "b_gradients": sample(6, 5),
    }
    makers: dict[str, MakeOptimizer] = {
        "adam": optim.Adam,
        "adam_options": partial(optim.Adam, lr=0.1, betas=(0.0, 0.9), eps=0.01, weight_decay=0.1),
        "adamw": optim.AdamW,
        "adamw_options": partial(optim.AdamW, lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.2),
        "adamw_groups": grouped_adamw,
        "sgd": optim.SGD,
        "sgd_momentum": partial(optim.SGD, lr=0.1, momentum=0.9),
        "sgd_dampening": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.25, weight_decay=0.1),
        "sgd_nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
        "sgd_groups": grouped_sgd,
    }
    cases = {"optimizer_inputs": inputs}
    for name, make in makers.items():
        cases[name] = optimizer_case(inputs, make, torch.inf)
        cases[f"{name}_clipped"] = optimizer_case(inputs, make, 3.75)
    return cases


def training_case() -> Case:
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    randomise(model)
    case = snapshot("state.", model.state_dict())
    case |= {"x": sample(8, 3), "target": sample(8, 1)}
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    for _ in range(10):
        optimizer.zero_grad()
        functional.mse_loss(model(case["x"]), case["target"]).backward()
        optimizer.step()
    return case | snapshot("after.", model.state_dict())


def attention_case(layer: nn.MultiheadAttention, inputs: Case, average: bool = True, **masks: Tensor) -> Case:
    """Differentiate the output and the attention weights together."""
    randomise(layer)
    leaves = {name: x.requires_grad_() for name, x in inputs.items()} | dict(layer.named_parameters())
    y, weights = layer(**inputs, **masks, average_attn_weights=average)
    seeds = {"seed": sample(*y.shape), "weights_seed": sample(*weights.shape)}
    torch.autograd.backward([y, weights], list(seeds.values()))
    case = snapshot("state.", layer.state_dict()) | inputs | seeds | {"y": y, "weights": weights}
    case |= {name: mask.long() if mask.dtype == torch.bool else mask for name, mask in masks.items()}
    return case | {f"grad.{name}": leaf.grad for name, leaf in leaves.items()}


def transformer_cases() -> dict[str, Case]:
    def inputs(query: list[int], key: list[int], value: list[int]) -> Case:
        return {"query": sample(*query) / 4, "key": sample(*key) / 4, "value": sample(*value)}

    padding = torch.tensor([[False, False, True], [False, False, False]])
    future = torch.ones(3, 3, dtype=torch.bool).triu(1)
    scaled = inputs([2, 2, 2, 3], [2, 2, 3, 3], [2, 2, 3, 2]) | {"bias": sample(2, 2, 3)}
    for leaf in scaled.values():
        leaf.requires_grad_()
    hidden = scaled["bias"].masked_fill(padding[:, None, None], -torch.inf)
    y = functional.scaled_dot_product_attention(scaled["query"], scaled["key"], scaled["value"], hidden)
    seed = sample(*y.shape)
    y.backward(seed)
    scaled |= {f"grad.{name}": leaf.grad for name, leaf in scaled.items()}
    return {
        "rms_norm": layer_case(nn.RMSNorm(5), sample(2, 2, 5)),
        "rms_norm_options": layer_case(nn.RMSNorm([2, 3], 0.25, False), sample(2, 2, 3)),
        "gelu_tanh": layer_case(nn.GELU("tanh"), sample(7)),
        "attention": scaled | {"padding": padding.long(), "y": y, "seed": seed},
        "multihead": attention_case(
            nn.MultiheadAttention(4, 2),
            inputs([3, 2, 4], [3, 2, 4], [3, 2, 4]),
            key_padding_mask=padding,
            attn_mask=future,
        ),
        "multihead_options": attention_case(
            nn.MultiheadAttention(4, 2, 0, False, True, True, kdim=3, vdim=2, batch_first=True),
            inputs([2, 2, 4], [2, 3, 3], [2, 3, 2]),
            average=False,
            key_padding_mask=sample(2, 3),
            attn_mask=sample(4, 2, 3),
        ),
        "multihead_unbatched": attention_case(
            nn.MultiheadAttention(4, 2, add_bias_kv=True), inputs([3, 4], [3, 4], [3, 4]), attn_mask=future
        ),
    }


def gpt_case() -> Case:
    """For a small file, the weights come from a formula, and every seventh gradient stands for all."""
    model = Gpt2(Config(vocabulary=11, context=6, layers=2, heads=2, width=16))
    for name, value in model.state_dict().items():
        value.copy_(torch.sin(torch.arange(value.numel()).double() ** 2 + len(name)).view_as(value) / 4)
    ids = torch.randint(11, (2, 7))
    loss = model(ids[:, :-1], ids[:, 1:])
    loss.backward()
    gradients = {f"grad.{name}": p.grad.flatten()[::7] for name, p in model.named_parameters()}
    return {"ids": ids, "loss": loss} | gradients


def recurrent_case(layer: nn.RNNBase) -> Case:
    """Run padded sequences through PyTorch's packing, from a given first state."""
    randomise(layer)
    x = sample(3, 4, 2).requires_grad_()
    first = {"h_0": sample(4, 3, 2)} | ({"c_0": sample(4, 3, 2)} if isinstance(layer, nn.LSTM) else {})
    lengths = torch.tensor([2, 4, 1])
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    output, last = layer(packed, tuple(first.values()) if len(first) == 2 else first["h_0"])
    output, _ = nn.utils.rnn.pad_packed_sequence(output, batch_first=True)
    y = torch.cat([part.flatten() for part in (output, *last)])
    seed = sample(*y.shape)
    y.backward(seed)
    case = snapshot("state.", layer.state_dict()) | first
    case |= {"x": x, "lengths": lengths, "y": y, "seed": seed, "dx": x.grad}
    return case | {f"grad.{name}": p.grad for name, p in layer.named_parameters()}


def resizing_case() -> Case:
    x = sample(1, 2, 3, 5)
    bilinear = partial(functional.interpolate, x, mode="bilinear")
    return {
        "x": x,
        "nearest": functional.interpolate(x, (2, 9)),
        "nearest_scaled": functional.interpolate(x, scale_factor=1.7),
        "bilinear": bilinear((5, 3)),
        "bilinear_scaled": bilinear(scale_factor=1.5),
        "bilinear_aligned": bilinear((4, 7), align_corners=True),
        "adaptive": functional.adaptive_avg_pool2d(x, (2, 3)),
        "adaptive_even": functional.adaptive_avg_pool2d(x, (3, 1)),
        "adaptive_global": functional.adaptive_avg_pool2d(x, 1),
    }


def matrix_optimizer_cases() -> dict[str, Case]:
    inputs = {"wide": sample(2, 4), "tall": sample(5, 3)}
    inputs |= {f"{name}_gradients": sample(10, *value.shape) for name, value in inputs.items()}
    makers: dict[str, MakeOptimizer] = {
        "rmsprop": optim.RMSprop,
        "rmsprop_options": partial(
            optim.RMSprop, lr=0.1, alpha=0.9, eps=0.01, weight_decay=0.1, momentum=0.5, centered=True
        ),
        "muon": optim.Muon,
        "muon_options": partial(
            optim.Muon,
            lr=0.1,
            weight_decay=0,
            momentum=0.5,
            nesterov=False,
            ns_steps=3,
            adjust_lr_fn="match_rms_adamw",
        ),
    }
    cases = {"matrix_inputs": inputs}
    for name, make in makers.items():
        params = {key: inputs[key].clone().requires_grad_() for key in ("wide", "tall")}
        optimizer = make(list(params.values()))
        for step in range(10):
            for key, param in params.items():
                param.grad = inputs[f"{key}_gradients"][step].clone()
            optimizer.step()
        cases[name] = {"moved": torch.cat([(param - inputs[key]).flatten() for key, param in params.items()])}
    return cases


def schedule_case() -> Case:
    schedulers = optim.lr_scheduler
    makers = {
        "one_cycle": partial(schedulers.OneCycleLR, max_lr=1, total_steps=12, final_div_factor=10),
        "restarts": partial(schedulers.CosineAnnealingWarmRestarts, T_0=5),
        "longer_restarts": partial(schedulers.CosineAnnealingWarmRestarts, T_0=3, T_mult=2, eta_min=0.1),
        "floor": partial(schedulers.CosineAnnealingLR, T_max=11, eta_min=0.1),
    }
    case = {}
    for name, make in makers.items():
        optimizer = optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        scheduler = make(optimizer)
        rates = []
        for _ in range(12):
            rates.append(scheduler.get_last_lr()[0])
            optimizer.step()
            scheduler.step()
        case[name] = torch.tensor(rates)
    return case


def encode(tensor: Tensor) -> str:
    values = tensor.flatten().tolist()
    if tensor.is_floating_point():
        entry = {"reals": [float(f"{value:.9g}") for value in values]}
    else:
        entry = {"integers": values}
    return json.dumps({"shape": list(tensor.shape)} | entry, allow_nan=False)


def render(cases: dict[str, Case]) -> str:
    """Return JSON with one tensor per line, so that diffs stay readable."""
    blocks = []
    for name, case in cases.items():
        lines = ",\n".join(f'  "{key}": {encode(value)}' for key, value in case.items())
        blocks.append(f'"{name}": {{\n{lines}\n}}')
    return "{\n" + ",\n".join(blocks) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).with_name("values.json")
    parser.add_argument("--out", type=Path, default=default, help="the file to write")
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    cases = layer_cases() | loss_cases() | optimizer_cases()
    cases |= {"training": training_case()} | transformer_cases() | {"gpt": gpt_case()}
    for name, kind in {"lstm": nn.LSTM, "gru": nn.GRU}.items():
        cases[name] = recurrent_case(kind(2, 2, num_layers=2, batch_first=True, bidirectional=True))
    cases |= {"resizing": resizing_case(), "schedules": schedule_case()} | matrix_optimizer_cases()
    arguments.out.write_text(render(cases))


if __name__ == "__main__":
    main()
