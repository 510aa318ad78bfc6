"""Exports molecular dynamics with a TorchANI potential, and runs it in eager PyTorch.

    pip install torchani matplotlib
    python examples/dynamics/export.py && python examples/dynamics/run.py

It writes dynamics.onnx, and dynamics.npz with the start and with eager PyTorch's energies. So that
nothing is downloaded, the potential is fitted here, to springs between the atoms of methanol.
"""

from __future__ import annotations

import numpy as np
import torch
import torchani
from torch import Tensor, nn

import onnx_grad_ext  # noqa: F401

# The units are Hartree, angstrom, dalton and femtosecond.
ACCELERATION = 0.26255
TIME_STEP, STEPS_PER_FRAME, FRAMES = 0.25, 10, 100
NUMBERS = torch.tensor([[6, 8, 1, 1, 1, 1]])
MASSES = torch.tensor([[12.011, 15.999, 1.008, 1.008, 1.008, 1.008]], dtype=torch.float64)
METHANOL = torch.tensor(
    [
        [-0.05, 0.67, 0],
        [-0.05, -0.76, 0],
        [-1.09, 0.98, 0],
        [0.44, 1.08, 0.89],
        [0.44, 1.08, -0.89],
        [0.86, -1.05, 0],
    ],
    dtype=torch.float64,
)


class Dynamics(nn.Module):
    """Some steps of velocity Verlet. It gives the new state, and the two energies there."""

    def __init__(self, potential: nn.Module) -> None:
        super().__init__()
        self.potential = potential

    def energy_and_forces(self, numbers: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_()
        energy = self.potential((numbers, positions)).energies.sum()
        return energy.detach(), -torch.autograd.grad(energy, positions)[0]

    def forward(
        self, numbers: Tensor, masses: Tensor, positions: Tensor, velocities: Tensor, steps: Tensor
    ) -> tuple[Tensor, ...]:
        kick = 0.5 * TIME_STEP * ACCELERATION / masses[..., None]
        energy, forces = self.energy_and_forces(numbers, positions)
        for _ in range(steps):
            velocities = velocities + kick * forces
            positions = positions + TIME_STEP * velocities
            energy, forces = self.energy_and_forces(numbers, positions)
            velocities = velocities + kick * forces
        kinetic = 0.5 * (masses[..., None] * velocities**2).sum() / ACCELERATION
        return positions, velocities, energy, kinetic


def fitted_potential() -> nn.Module:
    potential = torchani.arch.simple_ani(
        ("H", "C", "O"), "wb97x-631gd", self_energies="zero", strategy="pyaev", repulsion=False
    ).double()
    optimizer = torch.optim.Adam(potential.requires_grad_().parameters(), 1e-3)
    for _ in range(300):
        shaken = METHANOL + 0.08 * torch.randn(32, 6, 3, dtype=torch.float64)
        stretch = torch.cdist(shaken, shaken) - torch.cdist(METHANOL, METHANOL)
        energies = potential((NUMBERS.expand(32, -1), shaken)).energies
        optimizer.zero_grad()
        nn.functional.mse_loss(energies, 0.1 * stretch.square().sum((1, 2))).backward()
        optimizer.step()
    return potential.requires_grad_(False)


def main() -> None:
    torch.manual_seed(0)
    model = Dynamics(fitted_potential()).eval()
    thermal = (ACCELERATION * 0.002 / MASSES[..., None]).sqrt()
    start = {
        "numbers": NUMBERS,
        "masses": MASSES,
        "positions": METHANOL[None],
        "velocities": thermal * torch.randn(1, 6, 3),
        "steps": torch.tensor(STEPS_PER_FRAME),
    }
    torch.onnx.export(
        model,
        tuple(start.values()),
        "dynamics.onnx",
        input_names=list(start),
        output_names=["new_positions", "new_velocities", "potential", "kinetic"],
        dynamic_shapes=(*[{1: "atoms"}] * 4, None),
    )
    state, energies = dict(start), []
    for _ in range(FRAMES):
        state["positions"], state["velocities"], *found = model(**state)
        energies.append([each.item() for each in found])
    times = TIME_STEP * STEPS_PER_FRAME * np.arange(1, FRAMES + 1)
    np.savez("dynamics.npz", eager=energies, times=times, **start)


if __name__ == "__main__":
    main()
