"""Which code gets traced arrays from `np.zeros` and its kin, so that it can fill them.

    found = np.zeros((2, 3))
    found[0] = gradient.numpy()

A plain array cannot take a traced value. The first recording learns that from the write, and the
next one traces the arrays that the functions around that line make.
"""

from __future__ import annotations

from .._record import origin, session

MAKERS = frozenset("array empty empty_like full full_like ones ones_like zeros zeros_like".split())


def ask_for_traced_arrays() -> bool:
    """Whether the next recording may get further, so that this one does not count."""
    present = session.current()
    codes = {x.f_code for x in origin.frames() if not origin.is_framework(x.f_code.co_filename)}
    makers = {code for code in codes if not MAKERS.isdisjoint(code.co_names)}
    fresh = {(code.co_filename, code.co_name) for code in makers} - present.array_makers
    present.array_makers |= fresh
    present.must_repeat |= bool(fresh)
    return bool(fresh)


def is_wanted() -> bool:
    """Whether the running code is to get a traced array."""
    makers, frame = session.current().array_makers, next(origin.frames(), None)
    return frame is not None and (frame.f_code.co_filename, frame.f_code.co_name) in makers
