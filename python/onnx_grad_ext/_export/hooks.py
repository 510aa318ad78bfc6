"""The list of hook modules."""

from __future__ import annotations

from .._control import branches
from .._hooks import windows
from .._numpy import crossings
from .._record import (
    autograd,
    concurrency,
    layers,
    numbers,
    script,
    sequences,
    sizes,
    tensors,
    ties,
)
from .._record.patches import Patches
from .._transforms import functorch


def install(patches: Patches) -> None:
    """The hooks of a recording."""
    patches.callback(tensors.keep_from_being_a_sequence)
    autograd.install(patches)
    branches.install(patches)
    concurrency.install(patches)
    layers.install(patches)
    numbers.install(patches)
    script.install(patches)
    sequences.install(patches)
    sizes.install(patches)
    tensors.install(patches)
    ties.install(patches)
    windows.install(patches)
    # These wrap some of the hooks above.
    functorch.install(patches)
    crossings.install(patches)
    tensors.keep_from_being_a_sequence()
    patches.follow_imports()


def trip(patches: Patches) -> None:
    """The tripwires that end PyTorch's own attempt when a model turns out to need this package."""
    autograd.trip(patches)
    functorch.trip(patches)
    layers.trip(patches)
    crossings.trip(patches)
    script.trip(patches)
    sequences.trip(patches)


def needs_us(model: object) -> bool:
    """Whether a script is known to need this package before it has run."""
    return script.needs_us(model)
