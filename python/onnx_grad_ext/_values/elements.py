"""What `.tolist()` gives while recording."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base import origin, session, source
from .._base.ledger import Reason
from .._base.patches import Function, paused
from .._control import escapes, sites
from . import numbers, text


def _length(tensor: Tensor) -> Any:
    size = _C.sizes(tensor)[0]
    return size if isinstance(size, int) else numbers.Whole(*size)


def to_list(tensor: Tensor) -> Any:
    with _compat.no_torch_function():
        if not _C.listening() or (escapes.is_fixed(tensor) and _C.has_fixed_sizes(tensor)):
            with paused():
                return tensor.tolist()
        if tensor.dim() == 0:
            return numbers.item(tensor)
        if numbers.is_number(_length(tensor)):
            return Elements(tensor.detach().clone())
        return [to_list(row) for row in tensor.unbind(0)]


def _unreadable(example: Any) -> Any:
    if isinstance(example, list):
        return [_unreadable(each) for each in example]
    with paused():
        dtype = torch.float64 if isinstance(example, float) else None
        scalar = torch.tensor(example, dtype=dtype, device="cpu")
    _C.poison(
        scalar,
        "Tensor.tolist",
        "the list's length is dynamic, and the graph would keep the example's",
        "Keep the values in a tensor, or do not declare that axis dynamic.",
    )
    return numbers.number(scalar, example)


class Elements(list[Any]):
    """A list of dynamic length. Functions may take its tensor; any other use keeps its length."""

    def __init__(self, tensor: Tensor) -> None:
        with paused():
            examples = tensor.tolist()
        # Compiled code can read a list's items unseen.
        super().__init__(_unreadable(examples))
        self._tensor: Tensor | None = tensor
        self._site = sites.Site(*sites.line_at_hand(), 0, "run")
        self._code = next((frame.f_code for frame in origin.frames()), None)

    @property
    def source_tensor(self) -> Tensor:
        if self._tensor is None:
            raise AttributeError("source_tensor")
        return self._tensor

    def _ask_for_run(self, tensor: Tensor) -> None:
        """Converted code can give a list that allows much more: see _staging/partitions.py."""
        if tensor.dim() != 1 or self._code is None or sites.ask_for_loop():
            return
        reason = Reason("a list from tolist() is changed or gone through")
        if escapes.matters(tensor) and session.ledger().advance(sites.LISTED, self._site, reason):
            session.current().convert([self._code], reason.problem)
            session.ledger().restart()

    def _settle(self, *, changes: bool) -> None:
        tensor = self._tensor
        if tensor is None or not _C.listening():
            return
        with _compat.no_torch_function():
            self._ask_for_run(tensor)
            rows = [tensor.select(0, i) for i in range(numbers.plain(_length(tensor)))]
        list.__setitem__(self, slice(None), map(to_list, rows))
        self._tensor = None if changes else tensor

    def __len__(self) -> Any:
        is_dynamic = self._tensor is not None and _C.listening() and not source.is_in_subscript()
        return _length(self.source_tensor) if is_dynamic else super().__len__()

    def __bool__(self) -> bool:
        return bool(self.__len__() > 0)

    def __getitem__(self, index: Any) -> Any:
        if self._tensor is None or not _C.listening():
            return super().__getitem__(index)
        if isinstance(index, slice) and index.step is not None and index.step < 0:
            return list(self)[index]
        return to_list(self._tensor[index])

    def __contains__(self, value: Any) -> bool:
        tensor = self._tensor
        if tensor is not None and tensor.dim() == 1 and isinstance(value, int | float):
            return bool((tensor.double() if isinstance(value, float) else tensor).eq(value).any())
        return value in list(self)

    def __repr__(self) -> str:
        if self._tensor is None:
            return super().__repr__()
        with paused():
            content = repr(self._tensor.tolist())
        return text.show(content, self._tensor, None)

    def __radd__(self, other: Any) -> Any:
        return other + list(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


def _settling(name: str, changes: bool) -> Function:
    def method(self: Elements, *args: Any, **kwargs: Any) -> Any:
        self._settle(changes=changes)
        others = [list(each) if type(each) is Elements else each for each in args]
        return getattr(list, name)(self, *others, **kwargs)

    return method


for _name in """__add__ __eq__ __ge__ __gt__ __iter__ __le__ __lt__ __mul__ __ne__ __reversed__
__rmul__ copy count index""".split():
    setattr(Elements, _name, _settling(_name, changes=False))
for _name in """__delitem__ __iadd__ __imul__ __setitem__ append clear extend insert pop remove
reverse sort""".split():
    setattr(Elements, _name, _settling(_name, changes=True))
