"""The differences from PyTorch that are meant. Each reason is a row of docs/from-pytorch.md, or of "Numbers"
in docs/api.md, unless it is the reference that is wrong."""

import torch

GRADIENTS = {"da", "db", "dc"}
SIXTEEN_BITS = {torch.float16, torch.bfloat16}
NEAR_THE_LARGEST = {"huge", "all bounds"}
SQUARES_OUT_OF_RANGE = NEAR_THE_LARGEST | {"large", "small", "large constant", "all large", "all small"}
FAR_FROM_ZERO = {"constant", "large constant", "offset"}
ONE_KEY_HAS_ALL_THE_WEIGHT = FAR_FROM_ZERO | {"moderate", "large", "all large"}

LOSSES = (
    "mse_loss",
    "cross_entropy",
    "binary_cross_entropy",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "nll_loss",
    "kl_div",
    "linear_cross_entropy",
)
PRODUCTS = ("matmul", "linear", "conv", "attention", "mul_broadcast", "div_broadcast")
CENTRED = ("var", "std", "layer_norm", "group_norm", "batch_norm")
SQUARING = (*CENTRED, "norm", "rms_norm")


def in_other_dtypes(d):
    if d.part == "accepted" and not d.dtype.is_floating_point:
        return "more ops take integers and bools"
    if d.part == "refused" and ("needs a floating-point tensor" in d.detail or "needs a bool" in d.detail):
        return "some ops refuse integers"
    if d.part == "dtype" and d.op.startswith(LOSSES) and d.dtype in SIXTEEN_BITS:
        return "losses are f32"
    if d.part == "dtype" and d.op.startswith(("any", "all", "square")) and "torch.bool for" in d.detail:
        return "any, all and the square of bools are bool"
    return None


def by_design(d):
    if d.inputs == "empty" and (
        d.op.startswith(LOSSES) or (d.op.startswith("conv2d") and d.part == "accepted")
    ):
        return "empty inputs"
    if d.op.startswith("clamp") and d.part in GRADIENTS and d.inputs in {"ties", "moderate", "all bounds"}:
        return "clamp's gradient at a bound"
    if (d.op, d.dtype, d.part) == ("masked_fill", torch.float16, "y") and d.detail.startswith("-65504"):
        return "a finite fill stays finite"
    if d.op == "softplus" and (d.dtype, d.inputs) == (torch.float64, "moderate"):
        return "softplus has no threshold"
    if d.inputs == "not finite" and (
        d.part in GRADIENTS or d.op.startswith(("lerp", "pow_half", "interpolate_bilinear"))
    ):
        return "NaN and infinite inputs"
    if d.part in GRADIENTS and not d.result_fits:
        return "the gradient of a result that does not fit"
    return None


def at_a_limit(d):
    if d.inputs in NEAR_THE_LARGEST and d.op.startswith(PRODUCTS):
        return "products and their partial sums must fit in f32"
    if d.inputs == "all bounds" and d.op.startswith((*CENTRED, *LOSSES, "lerp", "rms_norm")):
        return "differences of inputs must fit in f32"
    if d.op == "pow" and d.part == "da" and not d.torch_is_right:
        return "products and their partial sums must fit in f32"
    if d.op.startswith(CENTRED) and (d.dtype, d.inputs) == (torch.float32, "offset") and not d.torch_is_right:
        return "a mean is rounded to f32"
    if (
        d.inputs in NEAR_THE_LARGEST
        and d.op in {"nll_loss", "normalize", "norm_cosine"}
        and not d.torch_is_right
    ):
        return "a mean loss's sum, and the norm that a vector is divided by, must fit in f32"
    if d.op == "linear_cross_entropy" and d.dtype in SIXTEEN_BITS and (d.part == "y" or not d.torch_is_right):
        return "linear_cross_entropy rounds its logits as linear does"
    if d.op == "attention" and d.part in {"da", "db"} and d.inputs in ONE_KEY_HAS_ALL_THE_WEIGHT:
        return "softmax's gradient comes from its rounded result"
    if d.op.startswith("batch_norm") and d.dtype == torch.float32 and d.inputs in {"offset", "huge"}:
        actual, _, exact = d.detail.split()[:3]
        if abs(float(actual) - float(exact)) < 1e-4:
            return "a GPU's running mean is rounded at each step"
    if "softmax" in d.op and d.part == "da" and d.dtype in SIXTEEN_BITS and not d.torch_is_right:
        return "softmax's gradient comes from its rounded result"
    return None


def in_the_reference(d):
    """PyTorch in f64 has no wider type to compute in. tests/core/ops/extremes_test.cc has such cases."""
    is_wide = d.dtype == torch.float64
    if is_wide and d.inputs in NEAR_THE_LARGEST and d.detail.split()[2] in {"inf", "-inf", "nan"}:
        return "the reference overflows"
    if is_wide and d.inputs in SQUARES_OUT_OF_RANGE and d.op.startswith((*SQUARING, "gelu_tanh")):
        return "the reference's squares overflow or underflow"
    if d.inputs in FAR_FROM_ZERO and d.op.startswith(CENTRED) and (is_wide or "constant" in d.inputs):
        return "the reference loses the mean"
    if d.op.startswith("logsumexp") and d.part == "da" and d.inputs in SQUARES_OUT_OF_RANGE | FAR_FROM_ZERO:
        return "the reference's gradient comes from its rounded result"
    if (d.op, d.part) == ("cross_entropy_soft", "da") and ("constant" in d.inputs or "small" in d.inputs):
        return "the exact gradient is 0, and both give only rounding"
    if is_wide and (d.op, d.inputs, d.part) == ("prod", "all small", "da") and " for 0 " in d.detail:
        return "the reference divides a product that has underflowed"
    if d.op == "mul_huge" and d.detail.startswith("0 for nan"):
        return "the reference rounds a scalar to infinity"
    return None


def explain(d):
    return in_other_dtypes(d) or by_design(d) or at_a_limit(d) or in_the_reference(d)
