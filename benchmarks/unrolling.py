"""Compares an unrolled loop with a Loop: python benchmarks/unrolling.py"""

import io
import time
import warnings

import onnxruntime
import torch

import onnx_grad_ext


class Dynamics(torch.nn.Module):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        layers = torch.nn.Linear(3, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)
        self.energy = torch.nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(self.steps):
            x = x.detach().requires_grad_()
            x = x - 0.01 * torch.autograd.grad(self.energy(x).sum(), x)[0]
        return x


def measure(steps: int, unroll: int) -> list[float]:
    """The CPU times of the export, of loading the file, and of the fastest run."""
    x, file = torch.randn(256, 3), io.BytesIO()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    times = [time.process_time()]
    with onnx_grad_ext.options(unroll=unroll):
        axes = {"x": {0: "atoms"}}
        torch.onnx.export(Dynamics(steps), (x,), file, dynamo=False, dynamic_axes=axes)
    times.append(time.process_time())
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    for _ in range(21):
        times.append(time.process_time())
        session.run(None, {"x": x.numpy()})
    spans = [b - a for a, b in zip(times, times[1:], strict=False)]  # noqa: RUF007
    return [*spans[:2], min(spans[2:])]


def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_num_threads(1)
    measure(2, 0)
    print("| Steps | Export, s | Load, ms | Run, ms |\n|---:|---:|---:|---:|")
    for steps in (16, 128, 1024):
        columns = zip(measure(steps, steps), measure(steps, 0), (1, 1e3, 1e3), strict=True)
        print(f"| {steps} |", *(f"{a * k:.3g} / {b * k:.3g} |" for a, b, k in columns))


if __name__ == "__main__":
    main()
