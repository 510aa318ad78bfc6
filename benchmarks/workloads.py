"""The models that are timed. Their weights are random, and their sizes those of real use."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import rnn


class Derivative(nn.Module):
    """A derivative of a scalar `score`, which is also the forward-only floor."""

    def __init__(self, score: nn.Module) -> None:
        super().__init__()
        self.score = score
        self.eval()


class InputGradient(Derivative):
    def __init__(self, score: nn.Module) -> None:
        super().__init__(score.requires_grad_(False))  # Eager's best case: it saves less.

    def forward(self, x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(self.score(x, *others), x)


class Laplacian(InputGradient):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            (first,) = torch.autograd.grad(self.score(x), x, create_graph=True)
            total = 0
            for axis, column in enumerate(first.unbind(1)):
                (second,) = torch.autograd.grad(column.sum(), x, retain_graph=True)
                total = total + second[:, axis]
        return (total,)


class WeightGradients(Derivative):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            return torch.autograd.grad(self.score(*inputs), list(self.score.parameters()))


@dataclasses.dataclass
class Workload:
    model: Derivative
    timed: tuple[Tensor, ...]
    other: tuple[Tensor, ...]  # At other sizes, to show that the axes are dynamic.
    dynamic: list[dict[int, str]]
    tolerance: float = 1e-3  # As a share of the largest value of an output.


class TextClassifier(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 8, 4 * width, activation="gelu", batch_first=True, norm_first=True
                )
                for _ in range(4)
            )
        )
        self.head = nn.Linear(width, 5)

    def forward(self, embedded: Tensor) -> Tensor:
        return self.head(self.layers(embedded).mean(1)).log_softmax(1)[:, 0].sum()


def transformer() -> Workload:
    """Attribution to the tokens of a 4-layer encoder, 4 x 128 tokens"""
    model = InputGradient(TextClassifier())
    axes = [{0: "batch", 1: "length"}]
    return Workload(model, (torch.randn(4, 128, 256),), (torch.randn(3, 11, 256),), axes)


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.network(images), labels)


def labelled_images(model: Derivative, count: int, side: int) -> Workload:
    timed, other = ((torch.randn(n, 3, side, side), torch.randint(10, (n,))) for n in (count, 3))
    # Rounding can tip a ReLU or a maximum the other way, which changes a few elements outright.
    return Workload(model, timed, other, [{0: "batch"}] * 2, tolerance=5e-2)


def resnet() -> Workload:
    """Saliency of ResNet-18, 2 images of 224 x 224"""
    from torchvision.models import resnet18

    return labelled_images(InputGradient(Classifier(resnet18())), 2, 224)


def cnn_training() -> Workload:
    """Weight gradients of a small CNN, 32 images of 32 x 32"""
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
    return labelled_images(WeightGradients(Classifier(network)), 32, 32)


def stage(before: int, after: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (before, after):
        layers += [nn.Conv2d(width, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()]
    return nn.Sequential(*layers)


class GuidedDenoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList([stage(3, 32), stage(32, 64)])
        self.bottom = stage(64, 128)
        self.decoder = nn.ModuleList([stage(128 + 64, 64), stage(64 + 32, 32)])
        self.colours = nn.Conv2d(32, 3, 1)

    def forward(self, noisy: Tensor, observed: Tensor) -> Tensor:
        x, across = noisy, []
        for layer in self.encoder:
            across.append(layer(x))
            x = F.avg_pool2d(across[-1], 2)
        x = self.bottom(x)
        for layer, kept in zip(self.decoder, reversed(across), strict=True):
            x = layer(torch.cat([F.interpolate(x, scale_factor=2.0), kept], 1))
        return ((noisy - self.colours(x)).mean(1) - observed).square().sum()


def unet() -> Workload:
    """Diffusion guidance through a U-Net, 2 images of 64 x 64"""
    timed, other = ((torch.randn(n, 3, 64, 64), torch.randn(n, 64, 64)) for n in (2, 3))
    return Workload(InputGradient(GuidedDenoiser()), timed, other, [{0: "batch"}] * 2)


def perceptron(*widths: int, activation: type[nn.Module] = nn.SiLU) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in zip(widths, widths[1:], strict=False):
        layers += [nn.Linear(before, after), activation()]
    return nn.Sequential(*layers[:-1])


class Potential(nn.Module):
    def __init__(self, width: int = 128, waves: int = 32) -> None:
        super().__init__()
        self.elements = nn.Embedding(16, width)
        self.radial = nn.ModuleList(perceptron(waves, width, width) for _ in range(3))
        self.mix = nn.ModuleList(perceptron(width, width, width) for _ in range(3))
        self.energy = perceptron(width, 64, 1)
        self.register_buffer("frequencies", torch.arange(1, waves + 1) * math.pi / 8)

    def forward(self, positions: Tensor, numbers: Tensor, i: Tensor, j: Tensor) -> Tensor:
        r = (positions[j] - positions[i]).square().sum(1, keepdim=True).sqrt()
        bessel = torch.sin(r * self.frequencies) / r
        atoms = self.elements(numbers)
        for radial, mix in zip(self.radial, self.mix, strict=True):
            messages = atoms[j] * radial(bessel)
            received = torch.zeros_like(atoms).scatter_add(
                0, i[:, None].expand_as(messages), messages
            )
            atoms = atoms + mix(received / 10)
        return self.energy(atoms).sum()


def forces() -> Workload:
    """Forces of a message-passing potential, 256 atoms with 20 neighbours"""

    def system(atoms: int, neighbours: int) -> tuple[Tensor, ...]:
        positions = 6 * torch.rand(atoms, 3)
        nearest = torch.cdist(positions, positions).argsort(1)[:, 1 : neighbours + 1]
        i = torch.arange(atoms).repeat_interleave(neighbours)
        return positions, torch.randint(16, (atoms,)), i, nearest.flatten()

    axes = [{0: "atoms"}] * 2 + [{0: "pairs"}] * 2
    return Workload(InputGradient(Potential()), system(256, 20), system(9, 4), axes)


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = perceptron(3, 128, 128, 128, 128, 1, activation=nn.Tanh)

    def forward(self, points: Tensor) -> Tensor:
        return self.network(points).sum()


def pinn() -> Workload:
    """Laplacian of a tanh network, 4,096 points"""
    timed, other = ((torch.randn(n, 3),) for n in (4096, 7))
    return Workload(Laplacian(Field()), timed, other, [{0: "points"}])


class Recogniser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(80, 128, num_layers=2, bidirectional=True)
        self.letters = nn.Linear(256, 30)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        packed = rnn.pack_padded_sequence(frames, lengths, enforce_sorted=False)
        states, _ = rnn.pad_packed_sequence(self.lstm(packed)[0])
        return self.letters(states).log_softmax(2)[..., 0].sum()


def lstm() -> Workload:
    """Input gradient of a packed 2-layer BiLSTM, 8 sequences of up to 64 steps"""

    def speech(*lengths: int) -> tuple[Tensor, ...]:
        return torch.randn(max(lengths), len(lengths), 80), torch.tensor(lengths)

    timed, other = speech(50, 64, 37, 58, 33, 45, 61, 41), speech(3, 9, 5)
    axes = [{0: "steps", 1: "batch"}, {0: "batch"}]
    return Workload(InputGradient(Recogniser()), timed, other, axes)


class DepthwiseNetwork(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Conv2d(3, 16, 3, 2, 1))
        for before, after in ((16, 32), (32, 48), (48, 96)):
            wide = 4 * before
            self.extend([nn.Conv2d(before, wide, 1), nn.SiLU()])
            self.extend([nn.Conv2d(wide, wide, 3, 2, 1, groups=wide), nn.SiLU()])
            self.append(nn.Conv2d(wide, after, 1))

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).sin().sum()


def alone(score: nn.Module, timed: Tensor, other: Tensor, *axes: str) -> Workload:
    return Workload(InputGradient(score), (timed,), (other,), [dict(enumerate(axes))])


def mobile() -> Workload:
    """Saliency of a network of depthwise convolutions, 1 image of 224 x 224"""
    return alone(DepthwiseNetwork(), *(torch.randn(n, 3, 224, 224) for n in (1, 2)), "batch")


class FourierLayers(nn.Module):
    def __init__(self, width: int = 16, modes: int = 10) -> None:
        super().__init__()
        self.mixing = nn.Parameter(torch.randn(3, modes, modes, width, width, 2) / width)

    def forward(self, x: Tensor) -> Tensor:
        for weights in torch.view_as_complex(self.mixing):
            modes = len(weights)
            low = torch.fft.rfft2(x)[..., :modes, :modes]
            mixed = torch.einsum("bixy,xyio->boxy", low, weights)
            x = F.gelu(x + torch.fft.irfft2(mixed, x.shape[2:]))
        return x.square().sum()


def fourier() -> Workload:
    """Sensitivity of a Fourier neural operator, 4 fields of 16 x 64 x 64"""
    return alone(FourierLayers(), *(torch.randn(n, 16, 64, 64) for n in (4, 1)), "batch")


class SpectralLoss(nn.Module):
    def forward(self, audio: Tensor) -> Tensor:
        spectrum = torch.stft(audio, 512, 128, window=torch.hann_window(512), return_complex=True)
        return (spectrum.abs() + 0.1).log().sum()


def spectrogram() -> Workload:
    """Gradient of a loss on a spectrogram, 8 clips of 32,000 samples"""
    return alone(SpectralLoss(), torch.randn(8, 32000), torch.randn(2, 2000), "batch", "samples")


class StrainEnergy(nn.Module):
    def forward(self, deformations: Tensor) -> Tensor:
        return torch.linalg.eigvalsh(deformations.mT @ deformations).pow(1.3).sum()


def stresses() -> Workload:
    """Stresses from the eigenvalues of 8,192 matrices of 3 x 3"""
    cells = (torch.eye(3) + torch.randn(n, 3, 3) / 8 for n in (8192, 5))
    return alone(StrainEnergy(), *cells, "cells")


class Evidence(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        lengths = x.square().sum(1)
        kernel = torch.exp(x @ x.T - (lengths + lengths[:, None]) / 2) + 0.1 * torch.eye(len(x))
        factor = torch.linalg.cholesky(kernel)
        fit = torch.linalg.solve_triangular(factor, x[:, :1].sin(), upper=False)
        return fit.square().sum() / 2 + factor.diagonal().log().sum()


def gaussian() -> Workload:
    """Gradient of a Gaussian process's evidence, 400 points in float64"""
    return alone(Evidence(), *(torch.randn(n, 4).double() for n in (400, 9)), "points")


class Well(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = perceptron(3, 64, 64, 1)

    def forward(self, x: Tensor, steps: Tensor) -> Tensor:
        return self.net(x).sum() + x.square().sum()


class Descent(InputGradient):
    def forward(self, x: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
        for _ in range(steps):
            x = x - 0.01 * super().forward(x, steps)[0]
        return (x,)


def loop() -> Workload:
    """100 steps of gradient descent for 64 points, with the count as an input"""
    timed, other = ((torch.randn(n, 3), torch.tensor(steps)) for n, steps in ((64, 100), (3, 4)))
    return Workload(Descent(Well()), timed, other, [{0: "points"}, {}])


WORKLOADS: dict[str, Callable[[], Workload]] = {
    each.__name__: each
    for each in (
        *(transformer, resnet, unet, mobile, forces, pinn, cnn_training, lstm),
        *(fourier, spectrogram, stresses, gaussian, loop),
    )
}


def build(name: str) -> Workload:
    torch.manual_seed(0)
    return WORKLOADS[name]()
