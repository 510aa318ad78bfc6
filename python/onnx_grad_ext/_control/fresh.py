"""Which code gets traced arrays from `np.zeros` and similar functions, so that it can fill them.

    found = np.zeros((2, 3))
    found[0] = gradient.numpy()

A plain array cannot take a traced value. The first recording learns that from the write, and the
next one traces the arrays that the functions around that line make.
"""

from __future__ import annotations

from .._base import origin, session
from .._base.ledger import Reason, whether

_TRACED = whether("tracing the arrays that a function makes")
MAKERS = frozenset("array empty empty_like full full_like ones ones_like zeros zeros_like".split())


def ask_for_traced_arrays() -> bool:
    """Whether the next recording may get further, so that this one does not count."""
    codes = {x.f_code for x in origin.frames() if not origin.is_framework(x.f_code.co_filename)}
    makers = {(x.co_filename, x.co_name) for x in codes if not MAKERS.isdisjoint(x.co_names)}
    reason = Reason("a traced value is written into a plain NumPy array")
    return any([session.ledger().advance(_TRACED, each, reason) for each in makers])


def is_wanted() -> bool:
    """Whether the running code is to get a traced array."""
    frame = next(origin.frames(), None)
    function = frame and (frame.f_code.co_filename, frame.f_code.co_name)
    return session.ledger().choice(_TRACED, function)
