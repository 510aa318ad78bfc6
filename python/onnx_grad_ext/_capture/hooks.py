"""The list of hook modules. Their changes last for one run, and all threads see them."""

from __future__ import annotations

from torch.nn.utils import rnn

from .. import _compat
from .._base.patches import Patches
from .._control.tripwires import tripwire
from .._numpy import crossings
from .._record import autograd, concurrency, layers, lbfgs, script, sizes, tensors
from .._staging import likeness, operators
from .._transforms import functorch
from .._values import functions


def install(patches: Patches) -> None:
    """The hooks of a recording, for what its mode cannot see."""
    autograd.install(patches)
    concurrency.install(patches)
    functions.install(patches)
    layers.install(patches)
    lbfgs.install(patches)
    likeness.install(patches)
    operators.install(patches)
    script.install(patches)
    sizes.install(patches)
    tensors.install(patches)
    # These wrap some of the hooks above.
    functorch.install(patches)
    crossings.install(patches)
    patches.follow_imports()


def trip(patches: Patches) -> None:
    """The tripwires that end a run when the model turns out to need this package."""
    autograd.trip(patches)
    concurrency.trip(patches)
    functorch.trip(patches)
    layers.trip(patches)
    crossings.trip(patches)
    script.trip(patches)
    for target in _compat.PACKING:
        patches.wrap(*target, tripwire)
    # The function itself too, before it warns about lengths in a list.
    patches.divert(rnn.pack_padded_sequence, tripwire)
