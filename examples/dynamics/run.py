"""Runs what export.py has written, with no PyTorch, and plots the energies in dynamics.png."""

from __future__ import annotations

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime


def main() -> None:
    state = dict(np.load("dynamics.npz"))
    eager, times = state.pop("eager"), state.pop("times")
    session = onnxruntime.InferenceSession("dynamics.onnx")
    ours = np.empty_like(eager)
    for frame in range(len(times)):
        state["positions"], state["velocities"], *ours[frame] = session.run(None, state)
    print(f"The energies differ from eager PyTorch's by {abs(ours - eager).max():.1e} Hartree.")
    print(f"Their sum stays within {np.ptp(ours.sum(1)):.1e} Hartree.")

    _, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
    for name, weights in {"potential": [1, 0], "kinetic": [0, 1], "total": [1, 1]}.items():
        axes.plot(times, ours @ weights, label=f"{name}, ONNX Runtime")
    axes.plot(times, eager @ [[1, 0, 1], [0, 1, 1]], "k.", markersize=2)
    axes.lines[-1].set_label("eager PyTorch")
    axes.set(xlabel="Time, fs", ylabel="Energy, Hartree")
    axes.figure.legend(loc="outside upper center", ncols=2, frameon=False)
    axes.figure.savefig("dynamics.png", dpi=110)


if __name__ == "__main__":
    main()
