"""A *place*: an attribute, variable or entry of the model that a call changes."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NoReturn

from .. import _C
from .._control.sites import Site
from .._heap.slots import MISSING, Slot


def refusal(what: str, problem: str, line: str = "") -> _C.ExportError:
    return _C.ExportError(
        f"cannot carry the state {what} from call to call: {problem}.\n"
        + (f"  {line}\n" if line else "")
        + "Keep what changes in tensors or numbers, or export a single call under "
        "onnx_grad_ext.options(state='drop')."
    )


class Role(enum.Enum):
    #: It seems to be a cache, and is left alone. The witness checks that.
    CACHE = enum.auto()
    #: The next recording decides between the two below.
    NEW = enum.auto()
    #: No call seems to read what the one before has left in it. It gets a stand-in, to find out.
    HIDDEN = enum.auto()
    CARRIED = enum.auto()
    #: It is read, but seems to matter to no output, and is left alone. The witness checks that.
    IDLE = enum.auto()


@dataclasses.dataclass(eq=False)
class Place:
    name: str
    slot: Slot
    role: Role = Role.CARRIED
    #: What may stand in it while it is empty or None, and changes nothing.
    first: Any = MISSING
    #: Of the value that it was first seen to get.
    outline: Any = None
    can_be_carried: bool = True
    #: It holds a tensor of fixed sizes whose values follow a dynamic size.
    is_rescaled: bool = False
    #: What it holds depends on a dynamic size.
    follows_sizes: bool = False
    #: A number that depends on a dynamic size has replaced an earlier value in it.
    keeps_a_size: bool = False
    #: It holds nothing but numbers and other constants.
    is_flag: bool = False
    #: It seemed to be a cache, but only a path that no check has taken fills it.
    is_unchecked: bool = False
    #: The optimizer that keeps it.
    owner: Any = None
    #: The first line that has been seen to read it.
    line: str = ""
    #: A staged call takes an error for a failure to stage, so the next recording raises it again.
    refusal: Exception | None = None

    @property
    def site(self) -> Site:
        """A use of its stand-in rejects this."""
        return Site(self.name, id(self), 0, "state")

    def value(self) -> Any:
        value = self.slot.get()
        is_empty = value is MISSING or value is None
        return self.first if is_empty and self.first is not MISSING else value

    def refuse(self, problem: str) -> NoReturn:
        whose = f" of {type(self.owner).__name__}" if self.owner else ""
        self.refusal = refusal(f"'{self.name}'{whose}", problem, self.line)
        raise self.refusal
