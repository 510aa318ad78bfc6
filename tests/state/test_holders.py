"""State in all kinds of objects. It shows at the thirteenth call, which no check reaches."""

import collections
import contextvars
import ctypes
import decimal
import functools
import importlib.util
import io
import itertools
import queue
import random
import re
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch

from helpers import BesideAGradient, ExportError, Fn, check_calls, export_values, state_of

CALLS = [(torch.ones(3),)] * 14
ROWS = {0: {0: "n"}}


class Count:
    n = 0

    def __call__(self):
        self.n += 1
        return self.n


class Pair(tuple):
    pass


def counter(n=0):
    def tick():
        nonlocal n
        n += 1
        return n

    return tick


def with_count(holder):
    holder.count = Count()
    return holder


def late(tick):
    return lambda self, x: x * (2 if tick(self) > 12 else 3)


def first(items):
    return next(iter(items))


def queued(holder):
    holder.put(1)
    return holder.qsize()


KEPT = Count()
CARRIED = {
    "a key": (lambda: {Count(): 1}, lambda x: first(x)()),
    "a frozenset": (lambda: frozenset([Count()]), lambda x: first(x)()),
    "a view": (lambda: {1: Count()}.values(), lambda x: first(x)()),
    "a proxy": (lambda: types.MappingProxyType({1: Count()}), lambda x: x[1]()),
    "a weak reference": (lambda: weakref.ref(KEPT), lambda x: x()()),
    "an array of objects": (lambda: np.array([Count()]), lambda x: x[0]()),
    "a factory": (lambda: collections.defaultdict(counter()), lambda x: x.default_factory()),
    "an exception": (lambda: with_count(ValueError()), lambda x: x.count()),
    "a tuple": (lambda: with_count(Pair()), lambda x: x.count()),
    "a partial": (lambda: with_count(functools.partial(abs)), lambda x: x.count()),
    "a queue": (queue.Queue, queued),
    "two closures": (lambda: [counter(), counter()], lambda x: x[1]() * x[1]() * 0 + x[0]()),
}


@pytest.mark.parametrize("name", CARRIED)
def test_it_is_carried(name):
    make, tick = CARRIED[name]
    model = Fn(late(lambda self: tick(self.holder)), holder=make())
    check_calls(BesideAGradient(model), CALLS, tolerance=1e-5)


def added(self):
    self.holder += 1
    return self.holder


def bumped(holder):
    holder.value = getattr(holder, "value", 0) + 1
    return holder.value


def turned(holder):
    holder.move_to_end(first(holder))
    return first(holder)


def swapped(holder):
    holder.add(holder.pop() + 1)
    return first(holder)


REFUSED = {
    "a simple queue": (queue.SimpleQueue, queued, lambda x: x.qsize()),
    "an order": (lambda: collections.OrderedDict.fromkeys(range(20)), turned, list),
    "a set": (lambda: {0}, swapped, list),
    "a stream": (io.StringIO, lambda x: x.write("a") and x.tell(), io.StringIO.getvalue),
    "a C number": (ctypes.c_int, bumped, bytes),
    "a class": (lambda: type("Settings", (), {}), bumped, dir),
    "a context variable": (
        lambda: contextvars.ContextVar("calls", default=0),
        lambda x: x.set(x.get() + 1) and x.get(),
        lambda x: x.get(),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name_and_put_back(name):
    make, tick, read = REFUSED[name]
    before = read(holder := make())
    with pytest.raises(ExportError, match="state 'function.holder|state '.*holder"):
        export_values(Fn(late(lambda self: tick(self.holder)), holder=holder), CALLS[0])
    assert read(holder) == before


def test_a_number_that_no_tensor_holds_is_refused():
    with pytest.raises(ExportError, match="holder.*Decimal"):
        export_values(Fn(late(added), holder=decimal.Decimal(0)), CALLS[0])


@pytest.mark.parametrize("make", [counter, lambda: itertools.count().__next__])
def test_state_in_what_a_first_call_builds_is_refused(make):
    def tick(self):
        self.holder = self.holder or make()
        return self.holder()

    with pytest.raises(ExportError, match="holder"):
        export_values(Fn(late(tick), holder=None), CALLS[0])


CHANGES = {
    "a further layer": (
        lambda: torch.nn.Sequential(torch.nn.Tanh()),
        lambda self: self.holder.append(torch.nn.Tanh()),
        lambda holder, x: holder(x),
    ),
    "a function": (
        lambda: None,
        lambda self: setattr(self, "holder", torch.sin),
        lambda holder, x: x if holder is None else holder(x),
    ),
    "a longer tensor": (
        lambda: torch.ones(1),
        lambda self: setattr(self, "holder", torch.ones(self.rows)),
        lambda holder, x: x * len(holder),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_no_check_has_seen_is_no_cache(name):
    make, change, read = CHANGES[name]

    def model(self, x):
        y, self.rows = read(self.holder, x), len(x)
        if len(x) == 100:
            change(self)
        return y

    calls = [(torch.ones(n),) for n in (3, 100, 3)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*run time")
        try:
            check_calls(BesideAGradient(Fn(model, holder=make())), calls, ROWS, tolerance=1e-5)
        except (ExportError, UserWarning) as error:
            assert re.search("holder|n != 100", str(error))  # noqa: PT017


def test_an_array_behind_a_tensor_is_refused():
    def tick(self):
        self.array += 1
        return self.tensor[0]

    model = Fn(late(tick), array=(array := np.zeros(2)), tensor=torch.from_numpy(array))
    with pytest.raises(ExportError, match="array"):
        export_values(model, CALLS[0])


LIBRARY = """
import torch
calls, totals, average, late = 0, {"calls": 0}, torch.zeros(()), None

def count():
    global calls
    calls += 1
    return calls

def count_through_another():
    return count()

def count_in_a_dict():
    totals["calls"] += 1
    return totals["calls"]

def count_in_a_tensor():
    return average.add_(1)

def count_from_none():
    global late
    late = torch.ones(()) if late is None else late + 1
    return late

def name():
    return f"node{count()}"
"""
LAZY_LIBRARY = """
width, is_ready = 0, False

def get_width():
    global width, is_ready
    if not is_ready:
        width, is_ready = 7, True
    return width
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (file := tmp_path / "site-packages" / "counting.py").parent.mkdir()
    file.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("counting", file)
    monkeypatch.setitem(sys.modules, "counting", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    "how", ["", "_through_another", "_in_a_dict", "_in_a_tensor", "_from_none"]
)
def test_a_librarys_count_is_carried(library, how):
    model = Fn(late(lambda self: self.holder()), holder=getattr(library, f"count{how}"))
    check_calls(BesideAGradient(model), CALLS, tolerance=1e-5)


def test_a_librarys_count_may_only_make_names(library):
    check_calls(BesideAGradient(lambda x: first({library.name(): x * 2}.values())), CALLS)
    assert library.calls == len(CALLS)


def counted(holder):
    holder.n = getattr(holder, "n", 0) + 1
    return holder.n


@pytest.mark.parametrize(
    ("make", "tick"),
    [(lambda: torch.zeros(()), lambda x: x.add_(1)), (types.SimpleNamespace, counted)],
    ids=["tensor", "object"],
)
def test_what_a_cached_function_gives_is_state(make, tick):
    model = Fn(late(lambda self: tick(self.holder())), holder=functools.cache(make))
    with pytest.raises(ExportError, match="holder"):
        export_values(model, CALLS[0])
    model.holder()
    check_calls(BesideAGradient(model), CALLS, tolerance=1e-5)


def test_a_size_that_each_call_keeps_beside_a_table_is_no_cache():
    def model(self, x):
        y = x * self.hundreds
        self.table, self.hundreds = torch.ones(2), len(x) // 100
        return y

    calls = [(torch.ones(n),) for n in (3, 130, 3)]
    check_calls(BesideAGradient(Fn(model, table=None, hundreds=0)), calls, ROWS)


def test_the_length_of_a_cache_is_no_state():
    def model(self, x):
        if self.table is None or len(x) > self.length:
            self.table, self.length = torch.arange(len(x)), len(x)
        return x * self.table[: len(x)]

    calls = [(torch.ones(n),) for n in (3, 130, 3)]
    assert not state_of(check_calls(BesideAGradient(Fn(model, table=None, length=0)), calls, ROWS))


def test_a_stream_that_is_only_written_is_a_log():
    def model(self, x):
        self.log.write("called")
        return x * 2

    export_values(Fn(model, log=(log := io.StringIO())), CALLS[0])
    assert log.getvalue() == ""


def test_a_long_table_that_is_rescaled_is_no_cache():
    def model(self, x):
        if len(x) > len(self.table):
            self.table = torch.arange(len(x)) / len(x)
        return x * self.table[: len(x)]

    calls = [(torch.ones(n),) for n in (4, 5000, 4)]
    model = Fn(model, table=torch.arange(3000) / 3000)
    check_calls(BesideAGradient(model), calls, ROWS, tolerance=1e-5)


def test_a_cache_under_the_id_of_a_new_tensor():
    def model(self, x):
        self.setting = x * 1
        if (key := (id(self.setting), self.setting._version)) != self.cache.get("key"):
            self.cache["key"], self.cache["value"] = key, self.setting.cos()
        return self.cache["value"]

    export_values(Fn(model, cache={}), CALLS[0])


def beside(work, export):
    """What another thread gets from `work` during an export."""
    found, done = [], threading.Event()

    def repeat():
        while not done.wait(0.001):
            found.append(work())

    (thread := threading.Thread(target=repeat)).start()
    try:
        export()
    finally:
        done.set()
        thread.join()
    return found


def test_an_event_is_state_while_other_threads_run():
    def model(self, x):
        y = x * (2 if self.alarm.is_set() else 1)
        if x.sum() > 100:
            self.alarm.set()
        return y

    model = BesideAGradient(Fn(model, alarm=threading.Event()))
    calls = [(torch.full((3,), value),) for value in (1.0, 50.0, 1.0)]
    beside(lambda: None, lambda: check_calls(model, calls, tolerance=1e-5))


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (torch.manual_seed, lambda: torch.rand(()).item()),
        (random.seed, random.random),
        (np.random.seed, lambda: np.random.rand()),
    ],
    ids=["torch", "random", "numpy"],
)
def test_another_thread_keeps_its_own_random_numbers(seed, draw):
    def model(x):
        time.sleep(0.01)
        return x / 2 if x.sum() > 1 else x + torch.rand(3) + random.random() + np.random.rand()

    seed(5)
    drawn = [*beside(draw, lambda: export_values(lambda x: model(x + 9), CALLS[0])), draw()]
    seed(5)
    assert len(drawn) > 5
    assert drawn == [draw() for _ in drawn]


def test_a_shape_that_is_none_at_first():
    def model(self, x):
        if self.shape != x.shape:
            self.shape, self.grid = x.shape, [torch.linspace(0, 1, len(x))]
        return x * self.grid[0]

    calls = [(torch.ones(n),) for n in (3, 3, 8, 8, 3)]
    check_calls(BesideAGradient(Fn(model, shape=None, grid=None)), calls, ROWS, tolerance=1e-5)


def test_a_class_whose_module_is_no_text():
    export_values(Fn(lambda _, x: x * 2, odd=type("Odd", (), {"__module__": None})()), CALLS[0])


@pytest.mark.parametrize("read", [len, max, sum, lambda x: 100 * (40 in x)])
def test_a_set_of_sizes_that_is_read_is_refused(read):
    def model(self, x):
        self.seen.add(len(x))
        return x * (read(self.seen) > 50)

    with pytest.raises(ExportError, match="seen.*is read"):
        export_values(Fn(model, seen=set()), CALLS[0], ROWS)


@pytest.mark.parametrize("first", [None, torch.ones(1)], ids=["none", "tensor"])
def test_a_table_that_each_call_replaces_is_no_cache(first):
    def model(self, x):
        hundreds = 0 if self.table is None else len(self.table) // 100
        self.table = torch.ones(len(x))
        return x * hundreds

    calls = [(torch.ones(n),) for n in (3, 130, 3)]
    check_calls(BesideAGradient(Fn(model, table=first)), calls, ROWS)


def test_a_write_to_a_result_that_is_cached_by_its_size_is_refused():
    def model(self, x):
        return x * (self.zeros(len(x)).add_(1) > 12)

    with pytest.raises(ExportError, match="zeros"):
        export_values(Fn(model, zeros=functools.cache(lambda n: torch.zeros(n))), CALLS[0], ROWS)


def test_a_set_of_sizes_may_keep_a_log_short():
    def model(self, x):
        if len(x) not in self.seen:
            self.seen.add(len(x))
            print("a new size")
        return x * 2

    calls = [(torch.ones(n),) for n in (3, 130, 3)]
    check_calls(BesideAGradient(Fn(model, seen=set())), calls, ROWS)


def test_an_attribute_of_an_annotated_class():
    class Meter:
        total: float = 0.0

    def model(x):
        Meter.total = Meter.total + x.sum().item()
        return x * Meter.total

    check_calls(BesideAGradient(model), CALLS, tolerance=1e-5)


def test_a_library_keeps_what_it_sets_up_once(library):
    exec(compile(LAZY_LIBRARY, library.__file__, "exec"), vars(library))
    export_values(Fn(lambda self, x: x * self.width(), width=library.get_width), CALLS[0])
    assert library.get_width() == 7


def test_the_count_of_a_cache_is_refused():
    def model(self, x):
        return x * self.ones(len(x)) * (self.ones.cache_info().currsize > 12)

    with pytest.raises(ExportError, match="cache_info"):
        export_values(Fn(model, ones=functools.cache(lambda n: torch.ones(n))), CALLS[0], ROWS)
