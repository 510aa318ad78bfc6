"""Exports random programs, and judges each file far from its example.

    python tests/python_programs.py 5000

prints each program whose file is wrong, and the shares that were right, guarded and refused.
"""

import argparse
import collections
import contextlib
import functools
import gc
import io
import itertools
import linecache
import multiprocessing
import re
import resource
import signal
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import onnx
import torch

import onnx_grad_ext
from helpers import Fn, assert_close, in_turn, run, session
from program_grammar import FOOTER, HEADER, source_of

CALLS = 30
#: The program's own `raise` or `assert` has declined the input, and so must the file.
DECLINED = "declined"


def _models(seed):
    """Fresh models that share nothing, each with a function that describes its contents."""
    name, text = f"program_{seed}.py", source_of(seed)
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    code = compile(text, name, "exec")
    while True:
        exec(code, namespace := {"__name__": "__main__"})
        yield Fn(namespace["run"], **namespace["members"]()), namespace["contents"]


def _inputs(seed):
    """The example, its neighbours, and those that take the rare branches."""
    generator = torch.Generator().manual_seed(seed)
    # Loops over the rows can be nested, and eager PyTorch would need minutes for hundreds.
    most = 300 if len(re.findall(r"for (row|t|step,) ", source_of(seed))) < 2 else 21
    sizes = [[4, 2, 5, 1][seed // 4 % 4], 7, 1, 2, 4, 0, 5, min(37, most), most]
    inputs = [torch.randn(n, 3, generator=generator, dtype=torch.float64) for n in sizes]
    inputs[6] = inputs[6] * 50 + 20
    return [(x, torch.tensor(7 if i == 4 else (seed + i) % 4)) for i, x in enumerate(inputs)]


def _eager(model, args):
    """The results, DECLINED, or None if there is nothing to compare."""
    try:
        results = [y.detach() for y in model(*args)]
    except (ArithmeticError, RuntimeError, ValueError, IndexError, AssertionError) as error:
        return DECLINED if DECLINED in repr(error).lower() else None
    # The sine of a huge number magnifies rounding.
    return results if all((y.abs() < 1e6).all() for y in results) else None


def _export(seed, model, example):
    names, file = {"input_names": ["in0", "in1"], "dynamic_axes": {"in0": {0: "n"}}}, io.BytesIO()
    # A program that returns before its gradient would be PyTorch's to export.
    with onnx_grad_ext.options(always=source_of(seed)[len(HEADER) :].count("return") > 1):
        if seed % 2:
            return torch.onnx.export(model, example, **names).model_proto
        torch.onnx.export(model, example, file, dynamo=False, **names)
        return onnx.load_from_string(file.getvalue())


def _agrees(compute, want, may_fail, label):
    """False if the file fails where it has said that it may."""
    try:
        got = compute()
    except Exception as error:
        # The order that Python gives to a NaN is an accident, so no warning says this.
        if want is not DECLINED and not may_fail and "no key of a" not in str(error):
            raise
        return want is DECLINED
    assert want is not DECLINED, f"{label}: the model raises, and the file does not"
    for g, w in zip(got, want, strict=True):
        assert_close(g, w, 1e-5, label)
    return True


def _is_chaotic(models, calls):
    """Whether the model's own last results move under a change that is as small as rounding."""
    pair = next(models)[0], next(models)[0]
    for x, k in calls:
        want, got = _eager(pair[0], (x, k)), _eager(pair[1], (x * (1 + 1e-14), k))
    return any((a - b).abs().max() > 1e-6 for a, b in zip(want, got, strict=True) if a.numel())


@contextlib.contextmanager
def _unless_chaotic(models, calls):
    try:
        yield
    except AssertionError as error:
        if "tolerance" not in str(error) or not _is_chaotic(models, calls):
            raise


def judge(seed):
    """One of right, guarded, refused, and invalid if eager raises on the example. Or it raises."""
    inputs, models = _inputs(seed), _models(seed)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        expected = [_eager(next(models)[0], args) for args in inputs]
        if not isinstance(expected[0], list):
            return "invalid", ""
        model, contents = next(models)
        before = contents(model)
        try:
            proto = _export(seed, model, inputs[0])
        except onnx_grad_ext.ExportError as error:
            assert re.search(rf"program_{seed}.py:|state '", str(error)), error
            return "refused", str(error)
        finally:
            assert contents(model) == before, "the export has changed the model"
        guards = [
            x for x in map(lambda x: str(x.message), said) if re.match("onnx_gr.*run time", x)
        ]
        runtime, agreed = session(proto), []
        for k, (args, want) in enumerate(zip(inputs, expected, strict=True)):
            if want is not None:
                compute = functools.partial(run, runtime, args)
                with _unless_chaotic(models, [args]):
                    agreed.append(_agrees(compute, want, guards and k > 0, f"inputs {k}"))
        valid = [x for x, y in zip(inputs, expected, strict=True) if isinstance(y, list)]
        calls = list(itertools.islice(itertools.cycle(x for x in valid if len(x[0]) < 20), CALLS))
        results = in_turn(proto, calls)
        for k, args in enumerate(calls):
            if not all(agreed) or not isinstance(want := _eager(model, args), list):
                break
            with _unless_chaotic(models, calls[: k + 1]):
                agreed.append(_agrees(results.__next__, want, guards, f"call {k}"))
                continue
            break
    return ("right", "") if all(agreed) else ("guarded", "".join(guards[:1]))


class Hang(BaseException):
    pass


def _give_up(*_):
    raise Hang("no end after two minutes")


def _report(seed):
    sys.stdout = io.StringIO()
    resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, 120)
    try:
        return seed, *judge(seed)
    except (Exception, Hang) as error:
        return seed, "WRONG", f"{type(error).__name__}: {str(error).strip()[:400]}"


def _warm_up():
    """Going through PyTorch's own objects at each export would take a third of the time."""
    _report(1)
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, help="by default one for each core")
    parser.add_argument("--why", action="store_true", help="also print each guard and refusal")
    args = parser.parse_args()
    counts = collections.Counter()
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(args.jobs, context, _warm_up) as pool:
        seeds = range(args.first, args.first + args.count)
        for seed, verdict, reason in pool.map(_report, seeds, chunksize=10):
            counts[verdict] += 1
            if verdict == "WRONG" or (reason and args.why):
                print(
                    f"# {seed} {verdict}: {reason}\n{source_of(seed)[len(HEADER) : -len(FOOTER)]}"
                )
            if counts.total() % 250 == 0 or seed == seeds[-1]:
                print(", ".join(f"{n} {kind}" for kind, n in counts.most_common()), flush=True)
    return counts["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main())
