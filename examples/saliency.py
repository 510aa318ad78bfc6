"""Export the saliency map of a pretrained ResNet-18, and draw it from ONNX Runtime's result.

    python examples/saliency.py [IMAGE] [--output FOLDER]

Needs timm, matplotlib and onnxruntime. The first run downloads 45 MB of weights.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image

import onnx_grad_ext  # noqa: F401

# Rounding flips a few ReLUs and maxima. Eager PyTorch is as far from its own float64 result.
TOLERANCE = 0.02


class Saliency(torch.nn.Module):
    """The best class of each image, and how much each pixel matters to its score."""

    def __init__(self) -> None:
        super().__init__()
        self.classifier = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)
        config = self.classifier.pretrained_cfg
        self.register_buffer("mean", torch.tensor(config["mean"]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).view(3, 1, 1))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        images = images.detach().requires_grad_()
        scores, labels = self.classifier((images - self.mean) / self.std).max(dim=1)
        (gradient,) = torch.autograd.grad(scores.sum(), images)
        return labels, gradient.abs().amax(dim=1)


def load(path: Path, longest_side: int) -> torch.Tensor:
    """A batch of one image, with values in [0, 1]."""
    with Image.open(path) as file:
        picture = file.convert("RGB")
    picture.thumbnail((longest_side, longest_side))
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255


def draw(image: torch.Tensor, saliency: np.ndarray, label: int, path: Path) -> None:
    figure = Figure(figsize=(8, 5.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.imshow(image.permute(1, 2, 0))
    left.set_title(f"ImageNet class {label}")
    right.imshow(saliency, cmap="inferno", vmax=np.quantile(saliency, 0.995))
    right.set_title("Saliency, from ONNX Runtime")
    left.set_axis_off()
    right.set_axis_off()
    figure.savefig(path)


def main() -> None:
    sample = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", type=Path, default=sample)
    parser.add_argument("--output", type=Path, default=Path(), help="folder for the two files")
    options = parser.parse_args()
    image = load(options.image, 320)
    options.output.mkdir(parents=True, exist_ok=True)
    graph, picture = options.output / "saliency.onnx", options.output / "saliency.png"

    model = Saliency().eval()
    dynamic = torch.export.Dim.DYNAMIC
    torch.onnx.export(
        model,
        (torch.rand(2, 3, 224, 224),),
        graph,
        input_names=["images"],
        output_names=["labels", "saliency"],
        dynamic_shapes=({0: dynamic, 2: dynamic, 3: dynamic},),
        external_data=False,
    )

    # Neither the batch nor the image has the size that was exported.
    labels, saliency = onnxruntime.InferenceSession(graph).run(None, {"images": image.numpy()})
    eager_labels, eager_saliency = (value.numpy() for value in model(image))
    distance = np.linalg.norm(saliency - eager_saliency) / np.linalg.norm(eager_saliency)
    print(f"relative distance from eager PyTorch at {tuple(image.shape)}: {distance:.1e}")
    if labels[0] != eager_labels[0] or not distance < TOLERANCE:
        raise SystemExit("ONNX Runtime and eager PyTorch disagree")
    draw(image[0], saliency[0], labels[0], picture)
    print(f"wrote {graph} and {picture}")


if __name__ == "__main__":
    main()
