"""Writes the random programs that python_programs.py judges."""

import random
import re

HEADER = """\
import argparse, collections, contextlib, copy, dataclasses, functools, logging, math, queue
import random, threading, types, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch, torch.nn.functional as F

TABLE, SEEN, SCALES = {2: 0.5, 5: 1.5}, {}, [0.5, 1.5, 2.5]

@functools.lru_cache
def ramp(n):
    return torch.arange(n, dtype=torch.float64)[:, None] / 4

class Declined(ValueError):
    pass

def require(holds):
    if not holds:
        raise Declined("no")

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

@dataclasses.dataclass
class Meter:
    level: float = 0.5
    shared = 0.5

    def add(self, value):
        self.level = 0.5 * self.level + math.tanh(value)

    @property
    def twice(self):
        return self.level * 2

    @twice.setter
    def twice(self, value):
        self.level = value / 2

class Settings(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

def ticker(count=0):
    def tick():
        nonlocal count
        count += 1
        return count
    return tick

def members():
    torch.manual_seed(0)
    local = threading.local()
    local.v = 0.5
    return dict(
        net=torch.nn.Linear(3, 3).double(), named={"0": 0.5, "1": 2.0}, log=[], box=Box(),
        calls=collections.Counter(), scale=np.ones(3), count=0, tick=ticker(), meter=Meter(),
        space=argparse.Namespace(v=0.5), simple=types.SimpleNamespace(v=[0.5]), local=local,
        table=collections.UserDict(v=0.5), row=collections.UserList([0.5]),
        settings=Settings(v=0.5),
        chain=collections.ChainMap({"v": 0.5}), ordered=collections.OrderedDict(u=1.5, v=0.5),
        totals=collections.defaultdict(float), recent=collections.deque([0.5], maxlen=3),
        mean=torch.zeros(3, dtype=torch.float64), jobs=queue.Queue(), seen=set(), plain=0.5,
    )

def contents(self):
    own = {**vars(self), "jobs": self.jobs.queue}
    cells = self.tick.__closure__[0].cell_contents, hasattr(self.box, "value"), self.local.v
    return repr((own, cells, Meter.shared, SEEN, [x.grad for x in self.parameters()]))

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
        | <place> | x[0].tolist()[1] | float(x.detach().numpy().std()) | max(x[:, 1].tolist())""",
    "test": """len(x) > 3 | <whole> % 2 == 0 | <real> > 0.3 | x.sum() > 0 | (x > 1).any()
        | not <test> | (<test> and <test>) | (<test> or <test>) | <whole> in (1, 2, 5)
        | torch.equal(y, z) | x.shape == (4, 3) | isinstance(len(x), int) | bool(k > 1) | <rare>""",
    # No example passes these.
    "rare": """len(x) > 100 | len(x) == 37 | len(x) == 0 | x.numel() >= 60 | x.abs().max() > 20
        | k.item() == 7 | (x < -30).any() | float(x.sum()) > 200""",
    "place": """self.plain | self.meter.level | self.meter.twice | Meter.shared | self.space.v
        | self.simple.v[0] | self.table["v"] | self.row[0] | self.chain["v"] | self.ordered["v"]
        | self.totals["v"] | self.settings.v | self.local.v | self.recent[-1]""",
    "late": """self.count == 20 | self.count > 12 | self.count % 9 == 0 | self.tick() % 25 == 0""",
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
assert <test> or len(x) < 100, f'declined {len(x)} rows'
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
<place> = math.tanh(<real>)
<place> += 0.125; r = <place>
self.meter.add(<real>); r = self.meter.level
self.recent.append(math.tanh(<real>)); r = sum(self.recent) / len(self.recent)
self.mean = 0.9 * self.mean + y.detach().tanh().sum(0); z = z + self.mean
self.count += 1\nif <late>: <place> = <real>
self.count += 1\nif <late>: y = <tensor>
if <rare>: y = <tensor>
if <rare>: self.meter.add(<real>)
if <rare>: raise Declined(f'{len(x)} rows')
if len(x) == 0: return y, y * 2, x.new_zeros(2)
try: y = <tensor>\nfinally: self.count += 1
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
self.jobs.put(1); r = self.jobs.qsize() / 8
self.seen.add(len(x)); j = len(self.seen)
self.ordered.move_to_end(next(iter(self.ordered))); r = next(iter(self.ordered.values()))
r = next((v for v in x[:, 0].tolist() if v > 1), 0.25)
r = 2.0 if y.is_contiguous() else 3.0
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
try:\n    require(not (<rare>))\nexcept Declined:\n...\nelse:
if <rare>:
self.count += 1\nif <late>:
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
        return f"({chosen})" if match.group(1) in ("test", "rare") else chosen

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
