"""Random programs that mix tensor code with Python on sizes and items, and a judge for them.

    python tests/python_programs.py 5000

prints each program whose file is wrong, and the shares that were right, guarded and refused.
"""

import argparse
import collections
import io
import linecache
import multiprocessing
import random
import re
import resource
import signal
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import torch

import onnx_grad_ext
from helpers import Fn, assert_close, in_turn, run, session

HEADER = """\
import collections, contextlib, copy, functools, logging, math, random, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch, torch.nn.functional as F

TABLE, SEEN, SCALES = {2: 0.5, 5: 1.5}, {}, [0.5, 1.5, 2.5]

@functools.lru_cache
def ramp(n):
    return torch.arange(n, dtype=torch.float64)[:, None] / 4

def require(holds):
    if not holds:
        raise ValueError("no")

def slope(f, v):
    with torch.enable_grad():
        v = v * 1 if v.requires_grad else v.detach().requires_grad_()
        return torch.autograd.grad(f(v).sum(), v, create_graph=True)[0]

class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return v.sin()

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.5, 0.5) * ctx.saved_tensors[0].tanh()

class Box:
    __slots__ = ("value",)

def run(self, x, k):
    x = x.detach().requires_grad_()
    y, z, i, j, r = x * 1, x.cos(), len(x), 2, 0.5
"""
FOOTER = """\
    total = (y * r + z * i).sin().sum()
    return y, torch.autograd.grad(total, x)[0], x.new_tensor([i, j]) * r
"""

# A name in <> is replaced by one of its forms. y and z have x's sizes, i and j are ints, r a float.
FORMS = {
    "whole": """len(x) | x.shape[0] | x.size(1) | x.numel() | i | j | 3 | k.item() | int(k)
        | (x > 0).sum().item() | y.shape[:1].numel() | len(x[1:]) | x[:, 0].argmax().item()
        | (<whole> + <whole>) | (<whole> * 2 - 1) | (<whole> // 2) | (<whole> % 3)
        | abs(2 - <whole>) | min(<whole>, 4) | max(<whole>, <whole>) | int(<real>) | round(<real>)
        | math.ceil(<real>) | (<whole>).bit_length() | (<whole> >> 1) | (<whole> & 5)
        | divmod(<whole>, 3)[1] | sum(x.shape) | int(<test>) | int(np.ceil(<whole> / 3))
        | len(x[:, 0].tolist())""",
    "real": """r | 0.75 | x.mean().item() | float(x.max()) | (<whole> / 7) | float(<whole>)
        | math.sqrt(abs(<whole>)) | math.tanh(<real>) | math.log(len(x), 3) | (<real> * 0.5 + 0.1)
        | min(<real>, 1.5) | len(x) ** -0.5 | 2 ** -abs(<whole> % 5) | SCALES[<whole> % 3]
        | x[0].tolist()[1] | float(x.detach().numpy().std()) | max(x[:, 1].tolist())""",
    "test": """len(x) > 3 | <whole> % 2 == 0 | <real> > 0.3 | x.sum() > 0 | (x > 1).any()
        | not <test> | (<test> and <test>) | (<test> or <test>) | <whole> in (1, 2, 5)
        | torch.equal(y, z) | x.shape == (4, 3) | isinstance(len(x), int) | bool(k > 1)""",
    "tensor": """y | z | x | <tensor>.tanh() | (<tensor> * <real>) | (<tensor> + <whole> % 4)
        | (<tensor> - <tensor>.mean(0)) | <tensor>.flip(0) | <tensor>.roll(<whole>, 0)
        | <tensor>.reshape(-1).view(len(x), -1) | self.net(<tensor>) | <tensor>.t().contiguous().t()
        | F.pad(<tensor>, (0, 0, abs(<whole>) % 3, 0))[: len(x)] | (<tensor> * ramp(len(x)))
        | <tensor>.clamp(max=<real>) | torch.where(x > <real>, <tensor>, <tensor>)
        | (<tensor> + <tensor>[<whole> % len(x)]) | (<tensor> + <tensor>[:2].sum(0))
        | (<tensor> * torch.tensor([<real>, <whole> % 3, 1.0], dtype=x.dtype))
        | (<tensor> * torch.from_numpy(np.tanh(x.detach().numpy()))) | (<tensor> + x.data)""",
}
STATEMENTS = r"""
y = <tensor>
z = <tensor>
y = <tensor>
i = <whole>
j = <whole>
r = <real>
j += <whole>
y = y.clone(); y[: <whole>] = <real>
z = z.clone(); z[<whole> % len(x)] *= 2
z = z.contiguous().clone(); z.view(-1)[:: abs(<whole>) + 1] = 0
y = y * 1; y.t()[1].add_(<real>)
y = y * 1; y.data.clamp_(max=<real>)
y = y + 0; y[x > 0] = <real>
d = {'a': <whole>, 'b': <real>}; i, r = d['a'], d['b']
items = [<whole>, <whole>]; items.append(<whole>); j = items[-1] + len(items)
b = Box(); b.value = <tensor>; z = copy.copy(b).value
self.log.append(<real>); self.calls['run'] += 1
self.scale *= 0.5; y = y * torch.from_numpy(self.scale)
print(f'{<real>:.2f} of {x.shape}', '%d' % <whole>)
note = 'size ' + str(<whole>); logging.getLogger('model').debug(note)
self.log.append(f'{<whole>} and {<real>}')
assert <test> or len(x) < 100, f'{len(x)} rows'
require(y.isfinite().all() and len(x) > 0)
if <test>: warnings.warn('odd')
if not math.isfinite(<real>): raise FloatingPointError
try: r = 1 / len(x)\nexcept KeyError: r = 0.0
cache = {}\nif len(x) not in cache: cache[len(x)] = ramp(len(x))\nz = z + cache[len(x)]
y = y + torch.randn(3, generator=torch.Generator().manual_seed(5), dtype=x.dtype)
z = z * torch.from_numpy(np.random.default_rng(3).normal(size=3))
random.seed(1); r = r + random.random()
with ThreadPoolExecutor(1) as pool: y = pool.submit(torch.mul, <tensor>, <real>).result()
t = threading.Thread(target=lambda: None); t.start(); t.join()
for step in range(2): y = <tensor> + step
"""
# These decide something by a value or a size, or hide one.
HAZARDS = r"""
if <test>: y = <tensor>
if <test>: r = <real>\nelse: z = <tensor>
y = <tensor> if <test> else <tensor>
for step in range(<whole> % 4): z = (z + step).sin()
z = z + sum(row.sin() for row in x)
r = TABLE.get(<whole>, 1.0)
r = self.named[str(<whole> % 2)]
r = self.named[f'{<whole> % 2}']
j = len(set(x.shape))
j = len(x.split(2))
j = int(str(<whole>))
r = float(f'{<real>:.1f}')
r = 2.0 if type(len(x)) is int else 3.0
r = 2.0 if (x.sum() > 0).item() is True else 3.0
z = z + SEEN.setdefault(f'{len(x)}_rows', ramp(len(x)))
try: r = 1 / (<whole> % 3)\nexcept ZeroDivisionError: r = 0.0
try: require(<test>)\nexcept ValueError: y = -y
with contextlib.suppress(AssertionError):\n    assert <test>\n    z = -z
try: r = TABLE[<whole>]\nexcept KeyError: r = 0.25
y = y.tanh(); y.data.clamp_(min=0)
j = x.untyped_storage().nbytes()
a = np.zeros(3); torch.from_numpy(a).copy_(x[0].detach()); r = float(a.sum())
o = []; t = threading.Thread(target=lambda: o.append(x.sum())); t.start(); t.join(); y = y * o[0]
j = y.sum(1, keepdim=True).squeeze().dim()
r = sorted([<real>, <real>])[0]
"""


# Each is followed by a block, and has one in the place of each `...`.
BLOCKS = r"""
if <test>:
if <test>:\n...\nelse:
if <test>:\n...\nelif <test>:
for step in range(<whole> % 4):
for step in range(<whole> % 5):\n    if <test>: break
for step in range(3):\n    if <test>: continue
for row in x:\n    z = z + row.sin()
for step, (a, b) in enumerate(zip(x, z)):\n    y = y + a * b.tanh() / (step + 1)
w = z\nwhile (w * w).sum() > 2:\n    w = w * 0.6; y = y + w
for step in range(k):\n    y = (y + 0.1 * slope(lambda v: self.net(v * z).sin(), y)).tanh()
try:\n    require(<test>)\n...\nexcept ValueError:
"""
FLOW = r"""
if <test>: return y * 2, y, x.new_tensor([i, 0]) * 0.5
rows = []\nfor row in y: rows.append(row * r)\ny = torch.stack(rows)
y = torch.stack([row.tanh() if row.sum() > 0 else -row for row in y])
best = None\nfor row in z:\n    if row.sum() > 0: best = row\ny = y if best is None else y * best
z = z.clone()\nfor t in range(len(x)): z[t] = z[t] * 0.5 + y[t - 1]
self.box.value = y\nif <test>: self.box.value = z * 2\ny = self.box.value
y = Clip.apply(y * 2)
z = z + slope(lambda v: (v * y).sin() if <test> else v.square(), z)
y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))
r = float(all(row.sum() > -1 for row in x))
"""


def _expand(text, rng, depth=0):
    def form(match):
        forms = re.split(r"\s+\|\s", FORMS[match.group(1)])
        forms = [each for each in forms if depth < 2 or not re.search("<[a-z]+>", each)]
        chosen = _expand(rng.choice(forms), rng, depth + 1)
        return f"({chosen})" if match.group(1) == "test" else chosen

    return re.sub(r"<([a-z]+)>", form, text)


def _block(rng, depth, flow, most):
    return [line for _ in range(rng.randint(1, most)) for line in _statement(rng, depth, flow)]


def _statement(rng, depth, flow):
    kinds = [HAZARDS, FLOW, BLOCKS, STATEMENTS]
    (kind,) = rng.choices(kinds, [0.08, 0.2 * flow, 0.35 * flow * (depth < 2), 0.92])
    lines = []
    for line in _expand(rng.choice(kind.strip().splitlines()), rng).split(r"\n") + ["..."] * (
        kind is BLOCKS
    ):
        inner = _block(rng, depth + 1, flow, 2) if line == "..." else None
        lines += [line] if inner is None else [f"    {each}" for each in inner]
    return lines


def source_of(seed):
    """Every second pair of seeds has branches and loops."""
    rng = random.Random(seed)
    lines = _block(rng, 0, seed // 2 % 2, 3) + _block(rng, 0, seed // 2 % 2, 3)
    return HEADER + "".join(f"    {line}\n" for line in lines) + FOOTER


def _model(seed):
    name, text = f"program_{seed}.py", source_of(seed)
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    namespace = {"__name__": "__main__"}
    exec(compile(text, name, "exec"), namespace)
    torch.manual_seed(0)
    members = {
        "log": [],
        "calls": collections.Counter(),
        "scale": np.ones(3),
        "box": namespace["Box"](),
    }
    net = torch.nn.Linear(3, 3).double()
    return Fn(namespace["run"], net=net, named={"0": 0.5, "1": 2.0}, **members)


def _inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    sizes = [[4, 2, 5, 1][seed // 4 % 4], 7, 1, 2, 4]
    return [
        (torch.randn(n, 3, generator=generator, dtype=torch.float64), torch.tensor((seed + i) % 4))
        for i, n in enumerate(sizes)
    ]


def _eager(model, args):
    try:
        results = [y.detach() for y in model(*args)]
    except (ArithmeticError, RuntimeError, ValueError, IndexError, AssertionError):
        return None
    # The sine of a huge number magnifies rounding, and then there is nothing to compare.
    return results if all(y.abs().max() < 1e6 for y in results) else None


def judge(seed):
    """One of right, guarded, refused, and invalid if eager raises on the example. Or it raises."""
    inputs, model, file = _inputs(seed), _model(seed), io.BytesIO()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        expected = [_eager(_model(seed), args) for args in inputs]
        if expected[0] is None:
            return "invalid"
        # A program that returns before its gradient on every input would be PyTorch's to export.
        is_ordinary = all(each is None or torch.equal(each[0], 2 * each[1]) for each in expected)
        try:
            names = {"input_names": ["in0", "in1"], "dynamic_axes": {"in0": {0: "n"}}}
            with onnx_grad_ext.options(always=is_ordinary):
                if seed % 2:
                    proto = torch.onnx.export(model, inputs[0], **names).model_proto
                else:
                    torch.onnx.export(model, inputs[0], file, dynamo=False, **names)
                    proto = onnx.load_from_string(file.getvalue())
        except onnx_grad_ext.ExportError as error:
            assert f"program_{seed}.py:" in str(error), error
            return "refused"
    assert not model.log and not model.calls and model.scale.min() == 1
    warned = any(re.match("onnx_grad_ext.*run time", str(each.message)) for each in said)
    runtime, verdict = session(proto), "right"
    for k, (args, want) in enumerate(zip(inputs, expected, strict=True)):
        if want is None:
            continue
        try:
            got = run(runtime, args)
        except Exception:
            if k == 0 or not warned:
                raise
            verdict = "guarded"
            continue
        for g, w in zip(got, want, strict=True):
            assert_close(g, w, 1e-5, f"inputs {k}")
    if verdict == "right" and None not in expected:
        with warnings.catch_warnings(record=True):
            _compare_in_turn(model, proto, inputs, may_fail=warned)
    return verdict


def _compare_in_turn(model, proto, inputs, may_fail):
    results = in_turn(proto, inputs)
    for k, args in enumerate(inputs):
        if (want := _eager(model, args)) is None:
            return
        try:
            got = next(results)
        except Exception:
            if may_fail:
                return
            raise
        for g, w in zip(got, want, strict=True):
            assert_close(g, w, 1e-5, f"call {k}")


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
        return seed, judge(seed), ""
    except (Exception, Hang) as error:
        return seed, "WRONG", f"{type(error).__name__}: {str(error).strip()[:400]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    args = parser.parse_args()
    counts = collections.Counter()
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(mp_context=context) as pool:
        seeds = range(args.first, args.first + args.count)
        for seed, verdict, reason in pool.map(_report, seeds, chunksize=10):
            counts[verdict] += 1
            if reason:
                print(f"# {seed}: {reason}\n{source_of(seed)[len(HEADER) : -len(FOOTER)]}")
            if counts.total() % 250 == 0 or seed == seeds[-1]:
                print(", ".join(f"{n} {kind}" for kind, n in counts.most_common()), flush=True)
    return counts["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main())
