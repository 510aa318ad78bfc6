"""Exports an interatomic potential whose forward returns forces, and runs it in ONNX Runtime."""

import tempfile
from pathlib import Path

import torch
from torch import nn

# isort: split
import onnxruntime

import onnx_grad_ext  # noqa: F401 (the import is all that it takes)


class Potential(nn.Module):
    """The energy is a sum over pairs of neighbours. The forces are minus its gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.5, 3, 16))
        self.pair = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, positions: torch.Tensor, pairs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        positions = positions.detach().requires_grad_()
        distances = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=1, keepdim=True)
        energy = self.pair(torch.exp(-4 * (distances - self.centres) ** 2)).sum()
        (slope,) = torch.autograd.grad(energy, positions)
        return energy, -slope


def molecule(atoms: int) -> tuple[torch.Tensor, torch.Tensor]:
    return 3 * torch.rand(atoms, 3), torch.triu_indices(atoms, atoms, 1)


def main() -> None:
    torch.manual_seed(0)
    model = Potential().eval()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "potential.onnx"
        torch.onnx.export(
            model,
            molecule(5),
            path,
            input_names=["positions", "pairs"],
            output_names=["energy", "forces"],
            dynamic_shapes=({0: "atoms"}, {1: "pairs"}),
            verbose=False,
        )
        session = onnxruntime.InferenceSession(path)

    for atoms in (5, 2, 40):
        positions, pairs = molecule(atoms)
        (forces,) = session.run(
            ["forces"], {"positions": positions.numpy(), "pairs": pairs.numpy()}
        )
        expected = model(positions, pairs)[1]
        distance = (torch.from_numpy(forces) - expected).abs().max()
        print(
            f"{atoms:3} atoms: forces up to {expected.abs().max():.3f}, "
            f"distance from eager PyTorch {distance:.1e}"
        )


if __name__ == "__main__":
    main()
