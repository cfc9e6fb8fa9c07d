"""PyTorch's form of each op in run_ops.cc. A twin takes those of the inputs a, b and c that it names."""

import torch
import torch.nn.functional as F


def images(x):
    return x.reshape(len(x), 4, 3, 3)


def channels(x):
    return x[0, :4]


def labels(x):
    return torch.arange(len(x))


def thirds(x):
    return x.reshape(len(x), 3, x.shape[1] // 3)


def plain(function):
    return lambda a: function(a)


def paired(function):
    return lambda a, b: function(a, b)


def along(name, dim):
    return lambda a: getattr(a, name)(dim)


UNARY = "abs sign floor ceil round square sqrt rsqrt reciprocal exp expm1 log log1p sin cos erf neg"
BINARY = "add sub mul div pow maximum minimum eq ne lt le gt ge"
REDUCTIONS = "sum mean amax amin logsumexp any all"

TWINS = {
    **{name: plain(getattr(torch, name)) for name in [*UNARY.split(), "isnan", "isfinite", "tril", "triu"]},
    **{name: plain(getattr(F, name)) for name in ["relu", "gelu", "silu", "sigmoid", "tanh", "softplus"]},
    **{name: paired(getattr(torch, name)) for name in BINARY.split()},
    **{name: along(name, (0, 1)) for name in REDUCTIONS.split()},
    **{name + "_rows": along(name, 1) for name in REDUCTIONS.split()},
    **{name + "_columns": along(name, 0) for name in REDUCTIONS.split()},
    **{name: along(name, 1) for name in ["var", "std", "argmax", "argmin", "softmax", "log_softmax"]},
    "leaky_relu": lambda a: F.leaky_relu(a, 0.25),
    "gelu_tanh": lambda a: F.gelu(a, approximate="tanh"),
    "not": lambda a: ~a,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "mul_broadcast": lambda a, b: a * b[0],
    "div_broadcast": lambda a, b: a / b[0],
    "add_broadcast": lambda a, b: a + b[0],
    "mul_huge": lambda a: a * 1e40,
    "div_scalar": lambda a: a / 3,
    "less_than_tiny": lambda a: a < 1e-10,
    "pow_3": lambda a: a**3,
    "pow_half": lambda a: a**0.5,
    "pow_minus_2": lambda a: a**-2.0,
    "pow_of_2": lambda a: 2**a,
    "add_": lambda a, b: a.detach().clone().add_(b.detach()),
    "mul_": lambda a, b: a.detach().clone().mul_(b.detach()),
    "div_": lambda a, b: a.detach().clone().div_(b.detach()),
    "clamp": lambda a: a.clamp(0, 2),
    "clamp_tensors": lambda a, b, c: a.clamp(b, c),
    "lerp": lambda a, b: a.lerp(b, 0.25),
    "lerp_tensor": lambda a, b, c: a.lerp(b, c),
    "where": lambda a, b, c: torch.where(a > 0, b, c),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, -1e9),
    "mean_apart": lambda a: thirds(a).mean((0, 2)),
    "norm_apart": lambda a: torch.linalg.vector_norm(thirds(a), 2, (0, 2)),
    "var_columns": lambda a: a.var(0, correction=0),
    "norm": lambda a: torch.linalg.vector_norm(a),
    "norm_rows": lambda a: torch.linalg.vector_norm(a, 2, 1),
    "norm_1": lambda a: torch.linalg.vector_norm(a, 1, 1),
    "norm_3": lambda a: torch.linalg.vector_norm(a, 3, 1),
    "norm_inf": lambda a: torch.linalg.vector_norm(a, torch.inf, 1),
    "softmax_columns": lambda a: a.softmax(0),
    "matmul": lambda a, b: a @ b.T,
    "matmul_batched": lambda a, b: images(a) @ images(b),
    "linear": lambda a, b, c: F.linear(a, b, c[:, 0]),
    "attention": lambda a, b, c: F.scaled_dot_product_attention(a, b, c),
    "conv2d": lambda a, b, c: F.conv2d(images(a), images(b), c[:, 0], padding=1),
    "conv_transpose2d": lambda a, b, c: F.conv_transpose2d(images(a), images(b), channels(c), stride=2),
    "max_pool2d": lambda a: F.max_pool2d(images(a), 2, 1, 1),
    "avg_pool2d": lambda a: F.avg_pool2d(images(a), 2, 1, 1),
    "layer_norm": lambda a, b, c: F.layer_norm(a, (36,), b[0], c[0]),
    "rms_norm": lambda a, b: F.rms_norm(a, (36,), b[0], 1e-5),
    "group_norm": lambda a, b, c: F.group_norm(images(a), 2, channels(b), channels(c)),
    "batch_norm": lambda a, b, c: F.batch_norm(images(a), None, None, channels(b), channels(c), True),
    "batch_norm_eval": lambda a, b, c: F.batch_norm(
        images(a), channels(a).detach(), torch.ones_like(channels(a)), channels(b), channels(c)
    ),
    "conv2d_last": lambda a, b, c: F.conv2d(images(a), images(b), c[:, 0], padding=1),
    "conv2d_depthwise": lambda a, b: F.conv2d(images(a), b[0].reshape(4, 1, 3, 3), groups=4),
    "max_pool2d_last": lambda a: F.max_pool2d(images(a), 2, 1, 1),
    "avg_pool2d_last": lambda a: F.avg_pool2d(images(a), 2, 1, 1),
    "group_norm_last": lambda a, b, c: F.group_norm(images(a), 2, channels(b), channels(c)),
    "batch_norm_last": lambda a, b, c: F.batch_norm(images(a), None, None, channels(b), channels(c), True),
    "batch_norm_relu": lambda a, b, c: F.relu(
        F.batch_norm(images(a), None, None, channels(b), None, True) + images(c)
    ),
    "layer_norm_of_sum": lambda a, b, c: F.layer_norm(a, (36,), b[0], c[0]),
    "rms_norm_of_sum": lambda a, b: F.rms_norm(a, (36,), b[0], 1e-5),
    "linear_gelu": lambda a, b, c: F.gelu(F.linear(a, b, c[:, 0])),
    "linear_cross_entropy": lambda a, b: F.cross_entropy(F.linear(a, b), labels(a)),
    "sort": lambda a: a.sort(dim=1, stable=True).values,
    "argsort": lambda a: a.argsort(dim=1, descending=True, stable=True),
    "topk": lambda a: a.sort(dim=1, descending=True, stable=True).values[:, :5],
    "max_along": lambda a: a.max(1).values,
    "min_position": lambda a: a.min(1).indices,
    "cumsum": lambda a: a.cumsum(1),
    "cumprod": lambda a: images(a).cumprod(2),
    "prod": lambda a: images(a).prod(2),
    "scatter": lambda a, b: a.scatter(1, labels(a).unsqueeze(1), b[:, :1]),
    "scatter_add": lambda a, b: a.scatter_add(1, labels(a).unsqueeze(1), b[:, :1]),
    "index_add": lambda a, b: a.index_add(0, labels(a).flip(0), b),
    "one_hot": lambda a: F.one_hot(a.argmax(1), 36),
    "nonzero": lambda a: a.nonzero(),
    "masked_select": lambda a, b: a.masked_select(b > 0),
    "pad": lambda a: F.pad(a, (2, -1), value=1),
    "pad_reflect": lambda a: F.pad(images(a), (2, 1, 0, 1), "reflect"),
    "pad_replicate": lambda a: F.pad(images(a), (2, 1, 0, 1), "replicate"),
    "flip": lambda a: a.flip(0, 1),
    "roll": lambda a: a.roll(5, 1),
    "repeat": lambda a: a.repeat(2, 1),
    "repeat_interleave": lambda a: a.repeat_interleave(2, 1),
    "matmul_einsum": lambda a, b: torch.einsum("nchw,nkhw->kcn", images(a), images(b)),
    "conv1d": lambda a, b: F.conv1d(images(a).flatten(2), b[0].reshape(3, 4, 3), stride=2),
    "conv_transpose1d": lambda a, b: F.conv_transpose1d(images(a).flatten(2), b[0].reshape(4, 3, 3)),
    "adaptive_avg_pool2d": lambda a: F.adaptive_avg_pool2d(images(a), 2),
    "interpolate": lambda a: F.interpolate(images(a), 5),
    "interpolate_bilinear": lambda a: F.interpolate(images(a), 4, mode="bilinear"),
    "l1_loss": lambda a, b: F.l1_loss(a, b),
    "smooth_l1_loss": lambda a, b: F.smooth_l1_loss(a, b, beta=0.5),
    "huber_loss": lambda a, b: F.huber_loss(a, b, delta=0.5),
    "nll_loss": lambda a: F.nll_loss(a, labels(a)),
    "kl_div": lambda a: F.kl_div(a, torch.full_like(a, 0.25), reduction="sum"),
    "normalize": lambda a: F.normalize(a),
    "norm_cosine": lambda a, b: F.cosine_similarity(a, b),
    "mse_loss": lambda a, b: F.mse_loss(a, b),
    "cross_entropy": lambda a: F.cross_entropy(a, labels(a)),
    "cross_entropy_smoothed": lambda a: F.cross_entropy(a, labels(a), label_smoothing=0.25),
    "cross_entropy_soft": lambda a: F.cross_entropy(a, torch.full_like(a, 0.03125)),
    "binary_cross_entropy": lambda a: F.binary_cross_entropy_with_logits(a, torch.full_like(a, 0.25)),
    "gather": lambda a: a.gather(1, labels(a).unsqueeze(1).expand(-1, 3)),
    "index_select": lambda a: a.index_select(1, labels(a)),
    "embedding": lambda a: F.embedding(labels(a), a.T),
    "cat": lambda a, b: torch.cat([a, b], 1),
    "stack": lambda a, b: torch.stack([a, b]),
    "slice": lambda a: a[:, 1:-1:2],
    "chunk": lambda a: a.chunk(3, 1)[1],
    "expand": lambda a: a.expand(3, -1, -1),
    "permute": lambda a: images(a).permute(2, 0, 3, 1).flatten(1),
    "to_f16": lambda a: a.half(),
    "to_bf16": lambda a: a.bfloat16(),
    "to_f32": lambda a: a.float(),
    "to_i64": lambda a: a.long(),
    "to_bool": lambda a: a.bool(),
}
