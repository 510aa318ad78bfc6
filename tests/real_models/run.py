"""Export the input and parameter gradients of real models, and compare them with eager PyTorch.

    pip install timm transformers diffusers torch_geometric mace-torch
    python tests/real_models/run.py [NAME ...] [--legacy]

The pretrained models are downloaded from huggingface.co: about 1.5 GB in all.
"""

import argparse
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from models import SUBJECTS, Subject

import onnx_grad_ext  # noqa: F401


class Gradients(torch.nn.Module):
    """The loss, and its gradients for the first input and for every parameter that it uses."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.net, self.loss = subject.net, subject.loss

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first = inputs[0].detach().requires_grad_()
        loss = self.loss(self.net, first, *inputs[1:])
        weights = [weight for weight in self.net.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, [first, *weights], allow_unused=True)
        return loss, *(gradient for gradient in gradients if gradient is not None)


def distance(got: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest error of any output, as a share of that output's largest magnitude."""
    assert [x.shape for x in got] == [x.shape for x in expected]
    scales = np.array([np.abs(x).max(initial=0) for x in expected])
    # Some gradients, such as that of the keys' bias in attention, are zero but for rounding.
    scales[2:] = np.maximum(scales[2:], 1e-3 * scales[2:].max())
    errors = [np.abs(a - b).max(initial=0) for a, b in zip(got, expected, strict=True)]
    return float(np.max(errors / scales))


def run(name: str, legacy: bool, path: Path) -> bool:
    torch.manual_seed(0)
    subject = SUBJECTS[name]()
    model = Gradients(subject).eval()
    names = [f"input{i}" for i in range(len(subject.dynamic))]
    axes = dict(zip(names, subject.dynamic, strict=True))
    shapes = (tuple(subject.dynamic),)
    declared = {"dynamo": False, "dynamic_axes": axes} if legacy else {"dynamic_shapes": shapes}
    start = time.process_time()
    torch.onnx.export(model, subject.inputs[0], path, input_names=names, **declared)
    seconds = time.process_time() - start
    onnx.checker.check_model(path, full_check=True)

    session = onnxruntime.InferenceSession(path)
    distances = []
    for inputs in subject.inputs:
        got = session.run(None, {k: x.numpy() for k, x in zip(names, inputs, strict=True)})
        distances.append(distance(got, [x.detach().numpy() for x in model(*inputs)]))
    right = all(each <= subject.tolerance for each in distances)
    print(
        f"{name:11}{'ok' if right else 'WRONG':6}{len(got) - 1:4} gradients, exported in "
        f"{seconds:.0f} s of CPU time, distances {', '.join(f'{d:.1e}' for d in distances)}",
        flush=True,
    )
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SUBJECTS))
    parser.add_argument("--legacy", action="store_true", help="export with dynamo=False")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SUBJECTS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    failed = []
    for name in options.names or SUBJECTS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                right = run(name, options.legacy, Path(folder) / "model.onnx")
            except Exception:
                traceback.print_exc()
                right = False
        if not right:
            failed.append(name)
    print(f"failed: {', '.join(failed)}" if failed else "all match eager PyTorch")
    return 1 if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
