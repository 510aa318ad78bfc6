"""The step of torch.optim.LBFGS, as four loops with no branch.

PyTorch's own has some forty branches on the data in three levels of loops, which take minutes to
stage. This one takes the same decisions with `torch.where`. The witness runs PyTorch's.

The optimizer's state keeps its keys, but each list of the history is one tensor, with a row for
each item.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import session
from .._base.patches import Function, Patches
from .._staging import loops
from .._staging.steps import Steps, as_long_as
from .._values.numbers import as_tensor

#: The constants of the Wolfe conditions, and the shortest move that the search tries.
_DECREASE, _CURVATURE, _SHORTEST = 1e-4, 0.9, 1e-9
#: A pair joins the history only if its product is larger.
_LEAST_PRODUCT = 1e-10
_STEP = inspect.unwrap(torch.optim.LBFGS.step)
#: Older releases allow each search 25 evaluations, whatever is left of `max_eval`.
_LIMITS_SEARCHES = ("max_ls",) in _STEP.__code__.co_consts
_HISTORY = ("old_dirs", "old_stps", "ro")


class _Point(NamedTuple):
    """On the line that is searched."""

    t: Tensor
    loss: Tensor
    gradient: Tensor
    slope: Tensor


def _either(condition: Tensor, a: _Point, b: _Point) -> _Point:
    return _Point(*(torch.where(condition, x, y) for x, y in zip(a, b, strict=True)))


def _repeat(state: dict[str, Any], step: Callable[[], None]) -> None:
    loops.without_source(as_long_as(lambda: state["goes on"]), lambda _: step())


def _cubic_minimum(a: _Point, b: _Point, least: Tensor, most: Tensor) -> Tensor:
    """Of the cubic with both points' losses and slopes."""
    left, right = _either(a.t <= b.t, a, b), _either(a.t <= b.t, b, a)
    mean = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
    square = mean**2 - a.slope * b.slope
    root = square.sqrt()
    share = (right.slope + root - mean) / (right.slope - left.slope + 2 * root)
    best = right.t - (right.t - left.t) * share
    best = torch.where(least > best, least, best)
    return torch.where(square >= 0, torch.where(most < best, most, best), (least + most) / 2)


class _Search:
    """Finds a step that meets the strong Wolfe conditions, if `is_needed`."""

    holds = ("evaluate", "start", "state")

    def __init__(
        self, evaluate: Callable[[Tensor], _Point], start: _Point, t: Tensor, is_needed: Tensor
    ) -> None:
        self.evaluate, self.start = evaluate, start
        none = torch.zeros_like(is_needed)
        self.state: dict[str, Any] = {"goes on": is_needed, "t": t, "before": start}
        self.state |= {"ends": (start, start), "is done": ~none, "was at an end": none}
        self.state["evaluations"] = none.long()

    def _is_too_high(self, point: _Point) -> Tensor:
        return point.loss > self.start.loss + _DECREASE * point.t * self.start.slope

    def _is_flat(self, point: _Point) -> Tensor:
        return point.slope.abs() <= -_CURVATURE * self.start.slope

    def _extend(self, most: Any) -> None:
        """Goes further, until two points enclose a good one."""
        state = self.state
        before, new, count = state["before"], self.evaluate(state["t"]), state["evaluations"]
        is_last = count >= most
        is_high = self._is_too_high(new) | ((count > 1) & (new.loss >= before.loss))
        is_good = ~is_high & self._is_flat(new)
        state["ends"] = _either(is_last, self.start, _either(is_good, new, before)), new
        state["is done"] = is_last | is_good
        state["goes on"] = ~(state["is done"] | is_high | (new.slope >= 0))
        state["t"] = _cubic_minimum(before, new, new.t + 0.01 * (new.t - before.t), new.t * 10)
        state["before"], state["evaluations"] = new, count + 1

    def _trial_step(self) -> Tensor:
        """It may come close to an end of the interval, but not twice in a row."""
        a, b = self.state["ends"]
        least, most = torch.minimum(a.t, b.t), torch.maximum(a.t, b.t)
        t, margin = _cubic_minimum(a, b, least, most), 0.1 * (most - least)
        is_close = torch.minimum(most - t, t - least) < margin
        is_moved = is_close & (self.state["was at an end"] | (t >= most) | (t <= least))
        self.state["was at an end"] = is_close & ~is_moved
        inside = torch.where((t - most).abs() < (t - least).abs(), most - margin, least + margin)
        return torch.where(is_moved, inside, t)

    def _narrow(self) -> None:
        state = self.state
        (a, b), first_is_low, new = (
            state["ends"],
            state["first is low"],
            self.evaluate(self._trial_step()),
        )
        low, high = _either(first_is_low, a, b), _either(first_is_low, b, a)
        is_high = self._is_too_high(new) | (new.loss >= low.loss)
        state["is done"] = ~is_high & self._is_flat(new)
        turns = ~state["is done"] & (new.slope * (high.t - low.t) >= 0)
        low, high = _either(is_high, low, new), _either(is_high, new, _either(turns, low, high))
        a, b = state["ends"] = _either(first_is_low, low, high), _either(first_is_low, high, low)
        state["first is low"] = torch.where(is_high, a.loss <= b.loss, first_is_low)
        state["evaluations"] = state["evaluations"] + 1

    def run(self, most: Any, length: Tensor) -> tuple[_Point, Tensor]:
        """The point, and how often the loss was evaluated. `length` is that of a step of 1."""
        state = self.state

        def test() -> None:
            a, b = state["ends"]
            is_short = (b.t - a.t).abs() * length < _SHORTEST
            state["goes on"] = ~(state["is done"] | is_short) & (state["evaluations"] <= most)

        def narrow() -> None:
            self._narrow()
            test()

        _repeat(state, lambda: self._extend(most))
        state["first is low"] = state["ends"][0].loss <= state["ends"][1].loss
        test()
        _repeat(state, narrow)
        return _either(state["first is low"], *state["ends"]), state["evaluations"]


def _direction(state: dict[str, Any], gradient: Tensor) -> Tensor:
    """The two-loop recursion, over the pairs from the newest to the oldest and back."""
    changes, moves, weights = (state[key] for key in _HISTORY)
    count = len(weights)
    work = {"d": -gradient, "shares": torch.zeros_like(weights)}

    def backwards(i: Any) -> None:
        share = moves[i].dot(work["d"]) * weights[i]
        is_own = torch.arange(count, device=weights.device) == i
        work["shares"] = torch.where(is_own, share, work["shares"])
        work["d"] = work["d"] - share * changes[i]

    def forwards(i: Any) -> None:
        share = work["shares"][i] - changes[i].dot(work["d"]) * weights[i]
        work["d"] = work["d"] + share * moves[i]

    loops.without_source(Steps(count, lambda i: count - 1 - i), backwards)
    work["d"] = work["d"] * state["H_diag"]
    loops.without_source(Steps(count, lambda i: i), forwards)
    return work["d"]


def _remember(state: dict[str, Any], gradient: Tensor, most: int) -> None:
    change, move = gradient - state["prev_flat_grad"], state["d"] * state["t"]
    product = change.dot(move)
    joins = product > _LEAST_PRODUCT
    end = joins.long() + len(state["ro"])
    for key, row in zip(_HISTORY, (change, move, 1 / product), strict=True):
        state[key] = torch.cat([state[key], row[None]])[(end - most).clamp(min=0) : end]
    state["H_diag"] = torch.where(joins, product / change.dot(change), state["H_diag"])
    state["prev_flat_grad"] = gradient


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    tensor = value if isinstance(value, Tensor) else as_tensor(value, like.dtype)
    return tensor.detach().to(like.device, like.dtype)


def _first_values(parameters: list[Tensor]) -> dict[str, Tensor]:
    """With these, the first iteration is like any other."""
    like, size = parameters[0].detach(), sum(x.numel() for x in parameters)
    shapes = {"t": (), "prev_loss": (), "d": (size,), "prev_flat_grad": (size,)}
    shapes |= {"old_dirs": (0, size), "old_stps": (0, size), "ro": (0,)}
    found = {key: like.new_zeros(shape) for key, shape in shapes.items()}
    counts = {key: like.new_zeros((), dtype=torch.int64) for key in ("n_iter", "func_evals")}
    return {**found, **counts, "H_diag": like.new_ones(())}


def as_carried(optimizer: Any, key: str, value: Any) -> Any:
    """An entry that PyTorch's own step has left in the state, as this one keeps it."""
    if not isinstance(optimizer, torch.optim.LBFGS) or type(value) not in (list, int, float):
        return value
    first = _first_values(optimizer.param_groups[0]["params"]).get(key)
    if first is None or type(value) is not list:
        return value if first is None else _as_tensor(value, first)
    return torch.stack(value) if value else first


def _state_of(optimizer: Any) -> dict[str, Any]:
    parameters = optimizer.param_groups[0]["params"]
    state: dict[str, Any] = optimizer.state[parameters[0]]
    for key, first in _first_values(parameters).items():
        state[key] = as_carried(optimizer, key, state[key]) if key in state else first
    return state


def _step(optimizer: Any, closure: Function) -> Any:
    group = optimizer.param_groups[0]
    parameters, sign = group["params"], -1 if group.get("maximize") else 1
    tolerance, searches = group["tolerance_change"], group["line_search_fn"] is not None

    def evaluate() -> tuple[Any, Tensor, Tensor]:
        with torch.enable_grad():
            loss = closure()
        parts = [torch.zeros_like(x) if x.grad is None else x.grad for x in parameters]
        gradient = torch.cat([x.reshape(-1) for x in parts])
        return loss, sign * _as_tensor(loss, gradient).reshape(()), sign * gradient

    def move(change: Tensor) -> None:
        for x, part in zip(parameters, change.split([x.numel() for x in parameters]), strict=True):
            x.add_(part.view_as(x))

    def is_stationary() -> Tensor:
        found: Tensor = now["gradient"].abs().max() <= group["tolerance_grad"]
        return found

    def search(d: Tensor, t: Tensor, slope: Tensor, descends: Tensor) -> Tensor:
        saved = [x.clone() for x in parameters]

        def at(t: Tensor) -> _Point:
            move(t * d)
            _, loss, gradient = evaluate()
            for x, before in zip(parameters, saved, strict=True):
                x.copy_(before)
            return _Point(t, loss, gradient, gradient.dot(d))

        start = _Point(torch.zeros_like(t), now["loss"], now["gradient"], slope)
        most = group["max_eval"] - now["evaluations"] if _LIMITS_SEARCHES else 25
        found, evaluations = _Search(at, start, t, descends).run(most, d.abs().max())
        move(found.t * d)
        now["loss"], now["gradient"] = found.loss, found.gradient
        now["evaluations"] = now["evaluations"] + evaluations
        return torch.where(descends, found.t, t)

    def evaluate_again(_: Any) -> None:
        _, now["loss"], now["gradient"] = evaluate()
        now["evaluations"] = now["evaluations"] + 1

    def iterate() -> None:
        gradient, state["prev_loss"] = now["gradient"], now["loss"]
        _remember(state, gradient, group["history_size"])
        d, share = _direction(state, gradient), 1 / gradient.abs().sum()
        t = torch.where((state["n_iter"] == 0) & (share < 1), share, 1) * rate
        state["n_iter"], now["iterations"] = state["n_iter"] + 1, now["iterations"] + 1
        slope = gradient.dot(d)
        descends = ~(slope > -tolerance)
        goes_on = descends & (now["iterations"] < group["max_iter"])
        if searches:
            t = search(d, t, slope, descends)
        else:
            move(torch.where(descends, t * d, 0))
            loops.without_source(Steps(+goes_on.item(), lambda i: i), evaluate_again)
        state["d"], state["t"] = d, t
        rests = (d * t).abs().max() <= tolerance
        rests |= (now["loss"] - state["prev_loss"]).abs().double() < tolerance
        has_more = now["evaluations"] < group["max_eval"]
        now["goes on"] = goes_on & has_more & ~is_stationary() & ~rests

    result, loss, gradient = evaluate()
    state, rate = _state_of(optimizer), _as_tensor(group["lr"], gradient).reshape(())
    none = torch.zeros((), dtype=torch.int64, device=gradient.device)
    now = {"loss": loss, "gradient": gradient, "evaluations": none + 1, "iterations": none}
    now["goes on"] = ~is_stationary() & (group["max_iter"] > 0)
    _repeat(now, iterate)
    state["func_evals"] = state["func_evals"] + now["evaluations"]
    return result


def install(patches: Patches) -> None:
    def make(original: Function) -> Function:
        def step(optimizer: Any, closure: Function) -> Any:
            group = optimizer.param_groups[0]
            is_real = all(x.is_floating_point() for x in group["params"])
            is_known = group["line_search_fn"] in (None, "strong_wolfe")
            is_ours = session.is_open() and group["params"] and is_real and is_known
            return (_step if is_ours else original)(optimizer, closure)

        return step

    patches.divert(_STEP, make)
