"""Lists and deques whose length, or an index into which, only run time knows."""

import collections
import itertools

import pytest
import torch
from torch import nn

import onnx_grad_ext
from helpers import Fn, check, check_calls, check_guarded, check_values, leaf

ROWS = {0: {0: "n"}}
torch.manual_seed(0)
INPUTS = [(torch.rand(n, 3, dtype=torch.float64) * k,) for n, k in ((3, 2), (1, 0.1), (7, 3))]
Pair = collections.namedtuple("Pair", "row weight")


def recurrence(x):
    values = [x[0], x[0].cos()]
    for row in x:
        values.append((values[-1] + values[-2] * row).sin())
    return values[-1] + values[len(values) // 2]


def two_loop_recursion(x):
    history, out = collections.deque(maxlen=3), x[0]
    for row in x:
        q, alphas = row, []
        for s, rho in reversed(history):
            alphas.append(rho * s.dot(q))
            q = q - alphas[-1] * s
        for (s, rho), alpha in zip(history, reversed(alphas), strict=True):
            q = q + s * (alpha - rho)
        out = (out + q).sin()
        if row.sum() > 1:
            history.append((out, 1 / (1 + row.dot(row))))
    return out


def anderson(x):
    iterates, y = [], x[0]
    for row in x:
        iterates.append(y)
        iterates = iterates[-2:]
        y = (torch.column_stack(iterates).mean(1) + row).sin()
    return y


def slots_filled_later(x):
    slots, total = [None] * 8, x[0]
    for i in range(len(x)):
        slots[i] = x[i].sin()
    for i in reversed(range(len(x))):
        total = total.cos() * slots[i]
    return total


def sorted_and_popped(x):
    pairs = [Pair(row, row.sum().item()) for row in x]
    pairs.sort(key=lambda pair: pair.weight, reverse=True)
    pairs.insert(1, Pair(x[0].cos(), 0.5))
    last, first = pairs.pop(len(pairs) // 2), min(pairs, key=lambda pair: pair.row[1])
    rows, weights = zip(*pairs, strict=True)
    return torch.stack(rows[::-1]).sin() * torch.tensor(weights)[:, None] + last.row * first.row


def doubled(x):
    rows = [row.sin() for row in x]
    parts = [part.softmax(0) for part in x.chunk(len(x) // 3 + 1)]
    return torch.vstack(rows + rows) + torch.cat(parts * 2)


def kept_or_default(x):
    kept = [row for row in x if row.sum() > 1]
    return (kept or [x[0] * 2])[0].sin() * (2 if kept == [] else 3)


def best_of_few(x):
    candidates = [x[0].sin(), x[-1].cos(), x.mean(0)]
    ranked = sorted(candidates, key=lambda y: y[0])
    return ranked[0] * 2 + ranked[1].sin() + max(candidates, key=lambda y: (y[1] > 1, y[2]))


def starts_as_a_number(x):
    best, scale = float("inf"), 1
    for row in x:
        if row.sum() > 1:
            best, scale = min(best, row.sum()), row.max()
    return x.sin() * scale + 1 / best


def best_so_far(x):
    best, name = {"row": None}, None
    for row in x:
        if row.sum() > 1 and (best["row"] is None or row.sum() > best["row"].sum()):
            best["row"], name = row, "found"
    return (x[0] if best["row"] is None else torch.sin(best["row"])) * (2 if name is None else 3)


def tokens_from_a_tensor(x):
    tokens = x.argmax(1).tolist()
    while len(tokens) < 5:
        tokens.append((tokens[-1] + tokens.count(1) + 1) % 3)
    if 2 in tokens:
        tokens.remove(2)
    return x[:, tokens].sin() + torch.tensor([tokens])


def ranges_and_repeats(x):
    order = list(range(len(x) - 1, -1, -1))
    first = next((i for i in order if x[i].sum() > 2), -1)
    return x[order, [1] * len(x)].sin() * first


def picks_a_function(x):
    functions = [torch.sin, torch.cos, torch.tanh]
    y = x[0]
    for row in x:
        y = functions[row.argmax()](y + row)
    return y


def leaves_its_functions_early(x):
    for i, function in enumerate([torch.sin, torch.exp, torch.cos] * 5):  # noqa: B007
        x = function(x)
        if x.sum() > 9:
            break
    return x * i


def iterates(x):
    while True:
        x = x.sin() * 0.8
        yield x


def from_an_endless_generator(x):
    for i, y in enumerate(iterates(x)):  # noqa: B007
        if y.norm() < 0.3:
            break
    return y * y * i


def chunks(x):
    for start in range(0, len(x), 2):
        yield x[start : start + 2].sum(0)
    yield from x


def from_a_finite_generator(x):
    total = x[0]
    for chunk in chunks(x):
        total = (total + chunk).sin()
    return total + sum(chunks(x)) + sum(y[0] for y in itertools.islice(iterates(x), len(x)))


class Halving:
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return self

    def __next__(self):
        if self.x.norm() < 0.3:
            raise StopIteration
        self.x = self.x / 2
        return self.x


def from_an_iterator(x):
    total = x
    for y in Halving(x):
        total = (total + y).sin()
    return total


def with_a_progress_bar(x):
    tqdm = pytest.importorskip("tqdm")
    total = x[0]
    with tqdm.trange(len(x)) as bar:
        for i in bar:
            total = (total + x[i]).sin()
            bar.set_postfix(total=f"{total.sum().item():.2f}")
    for row in tqdm.tqdm(x):
        total = (total * row).cos()
    return total


def from_a_data_loader(x):
    total = x[0]
    for a, b in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x.cos()), 2):
        total = (total + (a * b).mean(0)).sin()
    return total


def matches_and_tries(x):
    total = x[0]
    for row in x:
        try:
            factor = torch.linalg.cholesky(torch.diag(row - 0.5))
        except torch.linalg.LinAlgError:
            factor = torch.diag(row)
        match ("sum", factor):
            case ("sum", matrix):
                total = (total + matrix.sum(0)).sin()
    return total


PROGRAMS = [
    *(recurrence, two_loop_recursion, anderson, slots_filled_later, sorted_and_popped, doubled),
    *(kept_or_default, best_of_few, starts_as_a_number, tokens_from_a_tensor, ranges_and_repeats),
    *(picks_a_function, leaves_its_functions_early, from_an_endless_generator),
    *(from_a_finite_generator, from_an_iterator, with_a_progress_bar, from_a_data_loader),
    *(matches_and_tries, best_so_far),
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_values_and_gradients(function):
    def with_slope(x):
        y = function(x := leaf(x))
        return y, torch.autograd.grad(y.sin().sum(), x)[0]

    with onnx_grad_ext.options(strict=True):
        check(with_slope, INPUTS, ROWS, tolerance=1e-7)


def test_an_exit_picks_its_head():
    def forward(self, x):
        for i in range(3):
            x = self.layers[i](x) + x
            if x.sum() > 2:
                break
        return self.heads[i](x)

    layers, heads = (nn.ModuleList(nn.Linear(3, 3) for _ in range(3)).double() for _ in range(2))
    with onnx_grad_ext.options(strict=True):
        check_values(Fn(forward, layers=layers, heads=heads), INPUTS, ROWS)


def test_a_write_to_an_item_is_not_lost():
    def writes(x):
        rows = [row * 2 for row in x]
        rows.append(x[0] + 1)
        rows[0].add_(1)
        return torch.stack(rows)

    check_guarded(writes, INPUTS, ROWS)


def test_a_list_that_may_be_another_is_changed_in_both():
    def appends(x):
        first = [x[0]]
        second = first if x.sum() > 1 else [x[0] * 2]
        second.append(x[0])
        return x * len(first)

    check_values(appends, INPUTS, ROWS)


def test_a_generator_expression_with_an_effect_stops_where_its_consumer_does():
    def counts(x):
        seen = []
        found = any(seen.append(row) or row.sum() > 0 for row in x)
        return x * found * len(seen)

    with onnx_grad_ext.options(strict=True):
        check_values(counts, INPUTS, ROWS)


def test_a_history_of_pairs_as_state():
    def step(self, x):
        for row, weight in self.history:
            x = (x + row * weight).sin()
        self.history.append((x, x.sum().item()))
        return x

    model = Fn(step, history=collections.deque(maxlen=20))
    with onnx_grad_ext.options(strict=True, always=True):
        check_calls(model, [(x,) for x in torch.rand(23, 3, dtype=torch.float64)])


def _large_entries(x):
    found = []
    for row in x:
        places = []
        for i in range(len(x)):
            if row[i % 3] > 0.5:
                places.append(i)
        found.append(places)
    return found


def padded_lists(x):
    return torch.tensor([each + [-1] * (len(x) - len(each)) for each in _large_entries(x)])


def one_of_the_lists(x):
    lists = _large_entries(x)
    return x * sum(lists[len(x) // 2]) + len(lists[-1]) + len(lists)


def lists_of_rows(x):
    groups = [[row * k for k in range(i + 1)] for i, row in enumerate(x)]
    return torch.stack([torch.stack(group).sum(0) for group in groups])


def table_of_sums(x):
    return torch.tensor([row.sum() for row in x])


def first_numbers(x):
    return x * sum([len(x), 5, 7][: len(x) - 1])


@pytest.mark.filterwarnings("ignore:onnx_grad_ext.*list of lists is not empty")
@pytest.mark.parametrize(
    "model", [padded_lists, one_of_the_lists, lists_of_rows, table_of_sums, first_numbers]
)
def test_lists_of_lists(model):
    check_values(model, INPUTS, ROWS)


def changed_afterwards(x):
    lists = _large_entries(x)
    lists[0].append(9)
    return x * len(lists[0])


def still_held(x):
    lists, last = [], []
    for i in range(len(x)):
        last.append(i)
        last = [i]
        lists.append(last)
    return x * len(lists[0])


@pytest.mark.parametrize("model", [changed_afterwards, still_held])
def test_a_change_to_an_inner_list_is_not_lost(model):
    check_guarded(model, INPUTS, ROWS)


class Summary:
    def __init__(self, rows):
        self.first = rows[0].cos()


def test_a_list_reaches_code_that_the_example_does_not_run():
    def model(x):
        rows = [row.sin() for row in x]
        return x * globals()["Summary"](rows).first if len(x) > 5 else x

    with onnx_grad_ext.options(strict=True):
        check_values(model, INPUTS, ROWS)
