"""Times single features and their gradients: python benchmarks/features.py [PATTERN]"""

import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, linalg

import onnx_grad_ext

#: The function, the sizes of its input with 0 for the dynamic one, and two values for that.
Feature = tuple[Callable[[Tensor], Tensor], tuple[int, ...], int, int]
Run = Callable[[Tensor], Sequence[Any]]


def regular(a: Tensor) -> Tensor:
    return a.double() / a.shape[-1] + 2 * torch.eye(a.shape[-1])


def symmetric(a: Tensor) -> Tensor:
    return regular(a + a.mT)


def places(x: Tensor) -> Tensor:
    """Rows in a scrambled order, with repeats."""
    return torch.arange(len(x)) * 7919 % (len(x) // 2 + 1)


def sampled(x: Tensor) -> Tensor:
    turn = torch.tensor([[[0.8, 0.31, 0.0], [-0.31, 0.8, 0.0]]]).expand(len(x), 2, 3)
    return F.grid_sample(x, F.affine_grid(turn, list(x.shape), False), align_corners=False)


SQUARE, ROWS, IMAGES = (0, 0), (0, 64), (0, 16, 64, 64)
FEATURES: dict[str, Feature] = {
    "solve": (lambda a: linalg.solve(regular(a), a[:, :4].double()), SQUARE, 16, 256),
    "solve, 6 x 6": (lambda a: linalg.solve(regular(a), a[..., :1].double()), (0, 6, 6), 8, 4096),
    "solve_triangular": (
        lambda a: linalg.solve_triangular(regular(a), a.double(), upper=False),
        *(SQUARE, 16, 256),
    ),
    "inv": (lambda a: linalg.inv(regular(a)), SQUARE, 16, 256),
    "inv, 3 x 3": (lambda a: linalg.inv(regular(a)), (0, 3, 3), 8, 20000),
    "slogdet": (lambda a: linalg.slogdet(regular(a))[1], SQUARE, 16, 256),
    "lu_factor": (lambda a: linalg.lu_factor(regular(a))[0], SQUARE, 16, 128),
    "cholesky": (lambda a: linalg.cholesky(symmetric(a)), SQUARE, 16, 256),
    "qr": (lambda a: linalg.qr(regular(a))[0].sin(), SQUARE, 16, 256),
    "eigvalsh": (lambda a: linalg.eigvalsh(symmetric(a)), SQUARE, 16, 128),
    "eigvalsh, 3 x 3": (lambda a: linalg.eigvalsh(symmetric(a)), (0, 3, 3), 8, 20000),
    "svdvals": (lambda a: linalg.svdvals(a.double()), SQUARE, 16, 128),
    "svdvals, 3 x 3": (lambda a: linalg.svdvals(regular(a)), (0, 3, 3), 8, 20000),
    "pinv": (lambda a: linalg.pinv(a.double()), (0, 16), 64, 4096),
    "kron": (lambda a: torch.kron(a, a[:4, :4].contiguous()), SQUARE, 8, 256),
    "cov": (lambda x: x.T.cov(), ROWS, 16, 20000),
    "std": (lambda x: x.std(1), ROWS, 16, 20000),
    "median": (lambda x: x.median(1)[0], ROWS, 16, 10000),
    "kthvalue": (lambda x: x.kthvalue(5, 0)[0], ROWS, 16, 10000),
    "cummax": (lambda x: x.cummax(0)[0], ROWS, 16, 10000),
    "prod": (lambda x: (1 + x / 100).prod(1), ROWS, 16, 20000),
    "logsumexp": (lambda x: x.logsumexp(1), ROWS, 16, 20000),
    "normalize": (lambda x: F.normalize(x).sin(), ROWS, 16, 20000),
    "cosine_similarity": (lambda x: F.cosine_similarity(x, x.roll(1, 0)), ROWS, 16, 20000),
    "pdist": (F.pdist, (0, 16), 16, 512),
    "cdist, p=1": (lambda x: torch.cdist(x, x[:32] + 1, 1), (0, 16), 40, 2048),
    "index by rows": (lambda x: x[places(x)], ROWS, 16, 20000),
    "index_put": (lambda x: x.index_put([places(x)], x.sin(), True), ROWS, 16, 20000),
    "gather": (lambda x: x.gather(1, torch.arange(64).flip(0).expand_as(x)), ROWS, 16, 20000),
    "repeat_interleave": (lambda x: x.repeat_interleave(4, 0), ROWS, 16, 10000),
    "tril": (lambda a: a.tril(), SQUARE, 16, 1024),
    "diag_embed": (torch.diag_embed, (0, 16), 16, 5000),
    "atan2": (lambda x: x.atan2(x.roll(1, 1)), ROWS, 16, 10000),
    "erfc": (torch.erfc, ROWS, 16, 10000),
    "mish": (F.mish, ROWS, 16, 10000),
    "stft": (
        lambda x: torch.stft(x, 512, window=torch.hann_window(512), return_complex=True).abs(),
        *((4, 0), 2048, 48000),
    ),
    "Tensor.unfold": (lambda x: x.unfold(1, 16, 4), (64, 0), 64, 4096),
    "fold": (lambda x: F.fold(x, 34, 3), (0, 72, 1024), 1, 16),
    "group_norm": (lambda x: F.group_norm(x, 4).sin(), IMAGES, 1, 16),
    "local_response_norm": (lambda x: F.local_response_norm(x, 5), IMAGES, 1, 16),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1), IMAGES, 1, 16),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 7), IMAGES, 1, 16),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGES, 1, 16),
    "interpolate, nearest": (lambda x: F.interpolate(x, (100, 100)), IMAGES, 1, 16),
    "pad, circular": (lambda x: F.pad(x, (2,) * 4, "circular"), IMAGES, 1, 16),
    "grid_sample": (sampled, IMAGES, 1, 16),
}


class WithGradient(torch.nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        y = self.function(x)
        return y.detach(), torch.autograd.grad(y.square().sum(), x)[0]


def least_time(call: Callable[[], object]) -> float:
    """The CPU time of the fastest call within a tenth of a second."""
    spans: list[float] = []
    while len(spans) < 3 or sum(spans) < 0.1:
        start = time.process_time()
        call()
        spans.append(time.process_time() - start)
    return min(spans)


def from_file(path: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x.numpy()})


def by_export(model: WithGradient, x: Tensor, dynamic: list[int], folder: Path) -> Run:
    axes = {"x": dict.fromkeys(dynamic, "n")}
    path = folder / "export.onnx"
    torch.onnx.export(model, (x,), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    return from_file(path)


def by_trace(model: WithGradient, x: Tensor, dynamic: list[int], folder: Path) -> Run:
    module: Run = onnx_grad_ext.trace(model, (x,))
    return module


def by_export_aten(model: WithGradient, x: Tensor, dynamic: list[int], folder: Path) -> Run:
    shapes = (dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC),)
    example = torch.cat([x, x]) if len(x) == 1 else x  # torch.export fixes a size of 1.
    module = onnx_grad_ext.export_aten(model, example, dynamic_shapes=shapes).module()
    return lambda x: module(x)[0]


def by_command(model: WithGradient, x: Tensor, dynamic: list[int], folder: Path) -> Run:
    """The C++ API, on the module that trace() has saved."""
    saved, path = folder / "model.pt", folder / "command.onnx"
    onnx_grad_ext.trace(model, (x,)).save(str(saved))
    sizes = ",".join(f"n={size}" if i in dynamic else str(size) for i, size in enumerate(x.shape))
    command = ["onnx-grad-export", str(saved), str(path), "--input", f"x:float32:{sizes}"]
    if subprocess.run(command, capture_output=True).returncode:
        raise onnx_grad_ext.ExportError("the command has refused it")
    return from_file(path)


ROUTES = {
    "ONNX file": by_export,
    "`trace`": by_trace,
    "`export_aten`": by_export_aten,
    "C++ command": by_command,
}


def ratio(model: WithGradient, run: Run, x: Tensor) -> float:
    """Its time as a share of eager's, once its values have proved to be eager's."""
    for got, want in zip(run(x), model(x), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-3 * want.abs().max().item())
    return least_time(lambda: run(x)) / least_time(lambda: model(x))


def ratios_of(feature: Feature, folder: Path) -> dict[str, list[float]]:
    """For each route that takes the feature, its ratios at the two sizes."""
    function, sizes = feature[:2]
    torch.manual_seed(0)
    inputs = [torch.randn([size or length for size in sizes]) for length in feature[2:]]
    model, found = WithGradient(function).eval(), {}
    dynamic = [axis for axis, size in enumerate(sizes) if size == 0]
    for route, build in ROUTES.items():
        with contextlib.suppress(onnx_grad_ext.ExportError):
            run = build(model, inputs[0], dynamic, folder)
            found[route] = [ratio(model, run, x) for x in inputs]
    return found


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    names = [name for name in FEATURES if re.search(sys.argv[1] if sys.argv[1:] else "", name)]
    with tempfile.TemporaryDirectory() as folder:
        found = {name: ratios_of(FEATURES[name], Path(folder)) for name in names}
    print(f"| Feature | Input | n | {' | '.join(ROUTES)} |\n|---|---|---:|{'---:|' * len(ROUTES)}")
    for name in sorted(found, key=lambda name: -max(found[name]["ONNX file"])):
        _, sizes, small, large = FEATURES[name]
        shape = " × ".join(str(size or "n") for size in sizes)
        cells = [" / ".join(f"{x:.1f}" for x in found[name].get(each, ())) for each in ROUTES]
        cells = [cell or "refused" for cell in cells]
        print(f"| {name} | {shape} | {small} / {large} | {' | '.join(cells)} |")
    means = [
        statistics.geometric_mean(x for row in found.values() for x in row.get(route, ()))
        for route in ROUTES
        if any(route in row for row in found.values())
    ]
    print(f"| Geometric mean | | | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()
