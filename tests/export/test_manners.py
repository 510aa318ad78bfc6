"""Who exports a model, what an export prints, and what it leaves behind."""

import collections
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import ROUTES, Fn, check, export, export_values, in_new_process, leaf

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def slope(x):
    x = leaf(x)
    return grad(x.sin().sum(), x)[0]


class Slotted:
    __slots__ = ("count", "late")
    shared = 0


@pytest.mark.parametrize("route", ROUTES)
def test_all_that_the_model_reaches_is_as_before(route):
    table = functools.lru_cache(lambda: torch.arange(3.0))

    def busy(self, x):
        self.calls["forward"] += 1
        self.array[:2] *= 0.5
        self.slotted.count += 1
        self.slotted.late = Slotted.shared = 7
        self.net.weight.uses += 1
        self.python.seed(1)
        return slope(x * table() * next(self.steps)) + torch.from_numpy(self.numpy.random(3))

    model = Fn(
        busy,
        net=nn.Linear(1, 1),
        calls=collections.Counter(forward=1000),
        array=np.ones(4),
        slotted=Slotted(),
        python=random.Random(5),
        numpy=np.random.default_rng(5),
        steps=iter([1, 2, 3]),
    )
    model.slotted.count = model.net.weight.uses = 0
    with pytest.raises(onnx_grad_ext.ExportError, match=r"'steps'.*iterator"):
        export(model, (x := torch.ones(3),), {0: {0: "n"}}, route)
    with onnx_grad_ext.options(state="drop"):
        export(model, (x,), {0: {0: "n"}}, route)
    assert (model.calls, model.array.min(), next(model.steps)) == ({"forward": 1000}, 1, 1)
    assert (model.slotted.count, Slotted.shared, model.net.weight.uses) == (0, 0, 0)
    assert not hasattr(model.slotted, "late") and not vars(x)
    assert model.python.random() == random.Random(5).random()
    assert model.numpy.random() == np.random.default_rng(5).random()
    assert table.cache_info().currsize == 0


def test_what_another_thread_appends_meanwhile_stays():
    def logs(self, x):
        self.log.append("model")
        asked.release()
        answered.acquire()
        return slope(x)

    def work():
        while asked.acquire() and not done:
            model.log.append(sent.pop())
            answered.release()

    asked, answered = threading.Semaphore(0), threading.Semaphore(0)
    model, sent, done = Fn(logs, log=[]), list(range(100)), False
    worker = threading.Thread(target=work)
    worker.start()
    export(model, (torch.ones(2),))
    done = True
    asked.release()
    worker.join()
    assert model.log == list(range(99, len(sent) - 1, -1)) != []


def test_an_ordinary_model_whose_first_call_fills_a_cache_keeps_its_bytes():
    def exported():
        table = functools.lru_cache(lambda: torch.arange(3.0).sin())
        program = torch.onnx.export(Fn(lambda x: x * table()), (torch.ones(3),), verbose=False)
        return program.model_proto.SerializeToString()

    files = []
    for context in (onnx_grad_ext.options(), onnx_grad_ext.disabled()):
        with context:
            files.append(exported())
    assert files[0] == files[1]


@pytest.mark.parametrize("route", ROUTES)
def test_a_gradient_in_a_pool_is_noticed(route):
    def pooled(x):
        with ThreadPoolExecutor(1) as pool:
            return x + pool.submit(slope, x).result()

    check(pooled, [(torch.randn(3),), (torch.randn(3),)], route=route)


@pytest.mark.parametrize("route", ROUTES)
def test_a_weight_that_moves_through_data_is_noticed(route):
    def moves(self, x):
        self.weight.data.add_(x)
        return x * self.weight

    with pytest.warns(UserWarning, match="weight"):
        model = Fn(moves, weight=nn.Parameter(torch.ones(3)))
        check(model, [(torch.randn(3),), (torch.randn(3),)], route=route)


def exports_noisily():
    def noisy(x):
        assert x.isfinite().all()
        print("forward")
        return slope(x * len("-" * len(x)))

    torch.onnx.export(Fn(noisy), (torch.ones(2),), dynamic_shapes=(({0: "n"},),))


def test_the_model_is_heard_once_and_the_export_says_one_line():
    model, warning = in_new_process(exports_noisily).splitlines()
    assert model == "forward" and "run time" in warning


def test_a_refusal_names_the_users_line_and_the_librarys():
    namespace = {}
    source = "def noise(x):\n    return torch.poisson(x)"
    exec(compile(source, "site-packages/optics.py", "exec"), {"torch": torch}, namespace)
    with pytest.raises(onnx_grad_ext.ExportError, match=r"test_manners.py:\d+.*\n.*optics.py:2"):
        export_values(lambda x: namespace["noise"](x), (torch.ones(2),))


def test_tensors_that_another_thread_makes_meanwhile_keep_their_memory():
    made, done = [], threading.Event()

    def make():
        while not done.wait(0.002) and len(made) < 200:
            made.append(torch.full((20_000,), float(len(made))) + 0)

    thread = threading.Thread(target=make)
    thread.start()
    try:
        for _ in range(2):
            check(slope, [(torch.randn(20_000),)])
    finally:
        done.set()
        thread.join()
    assert made
    for value, x in enumerate(made):
        assert (x.resize_(50_000)[:20_000] == value).all()
