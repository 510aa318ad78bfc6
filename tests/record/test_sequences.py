"""Packed sequences and recurrent layers, at batches and lengths other than the example's."""

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.nn.utils import rnn

from helpers import assert_close, check, export, operator_types, script, session
from helpers import run as run_file

AXES = {0: {0: "batch", 1: "time"}, 1: {0: "batch"}}


class With(nn.Module):
    """A function of one submodule and the inputs."""

    def __init__(self, net, run):
        super().__init__()
        self.net, self.run = net, run

    def forward(self, *args):
        return self.run(self.net, *args)


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.LSTM(3, 4, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        x = x.detach().requires_grad_()
        outputs, (_, c) = self.net(rnn.pack_padded_sequence(x, lengths, True, False))
        padded, _ = rnn.pad_packed_sequence(outputs, True, 1.0, x.size(1))
        return padded, torch.autograd.grad([padded.sin().sum() + c.sum()], [x])[0]


def batches(*lengths, spare=1, dtype=torch.float32):
    lengths = lengths or ([3, 6, 1], [2, 1, 9, 4, 4], [1])
    return [
        (torch.randn(len(each), max(each) + spare, 3, dtype=dtype), torch.tensor(each))
        for each in lengths
    ]


def pack(x, lengths):
    return rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


def flat(states):
    return list(states) if isinstance(states, tuple) else [states]


def packed_outputs(net, x, lengths):
    outputs, states = net(pack(x, lengths))
    return [rnn.pad_packed_sequence(outputs, batch_first=True)[0], *flat(states)]


def padded_outputs(net, x, lengths):
    outputs, states = net(x)
    return [outputs, *flat(states)]


def with_gradients(run):
    def differentiated(net, x, lengths):
        x = x.detach().requires_grad_()
        results = run(net, x, lengths)
        loss = sum((result + 1).sin().sum() for result in results)
        return (*results, *grad(loss, (x, *net.parameters())))

    return differentiated


LAYERS = {
    "lstm": lambda **more: nn.LSTM(3, 4, batch_first=True, **more),
    "gru": lambda **more: nn.GRU(3, 4, batch_first=True, **more),
    "tanh": lambda **more: nn.RNN(3, 4, batch_first=True, **more),
    "relu": lambda **more: nn.RNN(3, 4, batch_first=True, nonlinearity="relu", **more),
    "projected": lambda **more: nn.LSTM(3, 4, batch_first=True, proj_size=2, **more),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("run", [packed_outputs, padded_outputs])
@pytest.mark.parametrize("name", LAYERS)
def test_stacked_bidirectional_layers_and_their_gradients(name, run):
    net = LAYERS[name](num_layers=2, bidirectional=True)
    check(With(net, with_gradients(run)), batches(), dynamic=AXES)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_float64_without_biases(name):
    net = LAYERS[name](bias=False, bidirectional=True).double()
    check(With(net, with_gradients(packed_outputs)), batches(dtype=torch.float64), dynamic=AXES)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("name", ["lstm", "gru", "tanh"])
def test_gradients_of_the_initial_states(name, packed):
    def run(net, x, lengths, h):
        h = h.detach().requires_grad_()
        states = (h, h.sin()) if name == "lstm" else h
        outputs, last = net(pack(x, lengths) if packed else x, states)
        outputs = outputs.data if packed else outputs
        return outputs, grad(outputs.square().sum() + flat(last)[-1].sin().sum(), h)[0]

    inputs = [(x, lengths, torch.randn(2, len(x), 4)) for x, lengths in batches()]
    check(With(LAYERS[name](bidirectional=True), run), inputs, dynamic={**AXES, 2: {1: "batch"}})


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_gradient_penalty(name):
    def run(net, x, lengths):
        x = x.detach().requires_grad_()
        score = packed_outputs(net, x, lengths)[0].square().sum()
        (slope,) = grad(score, x, create_graph=True)
        return grad(slope.square().sum(), (x, net.weight_hh_l0_reverse))

    check(With(LAYERS[name](bidirectional=True), run), batches(), dynamic=AXES)


def test_padding_is_never_read():
    inputs = batches()
    for x, lengths in inputs:
        x[torch.arange(x.size(1)) >= lengths[:, None]] = torch.nan
    check(With(LAYERS["lstm"](), with_gradients(packed_outputs)), inputs, dynamic=AXES)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_empty_batch(name):
    inputs = [*batches(), (torch.randn(0, 2, 3), torch.zeros(0, dtype=torch.int64))]
    check(With(LAYERS[name](), with_gradients(padded_outputs)), inputs, dynamic=AXES)


def test_packed_sequence_as_input_and_output():
    inputs = [(pack(*args),) for args in batches()]
    dynamic = {0: {0: "tokens"}, 1: {0: "time"}, 2: {0: "batch"}, 3: {0: "batch"}}
    check(LAYERS["gru"](), inputs, dynamic=dynamic, route="legacy")


def test_scripted_model():
    check(script(Scripted()), batches(), dynamic=AXES, route="legacy")


def test_dropout_between_layers():
    model = With(LAYERS["gru"](num_layers=2, dropout=1.0), with_gradients(packed_outputs)).train()
    check(model, batches(), dynamic=AXES, training=torch.onnx.TrainingMode.TRAINING)


def test_graph_keeps_the_fused_operator():
    model = With(LAYERS["lstm"](num_layers=2, bidirectional=True), packed_outputs)
    types = operator_types(export(model, batches()[0], AXES), while_finite=True)
    assert (types.count("LSTM"), types.count("Loop")) == (4, 0)  # One for each direction.


def test_unbatched_input():
    def run(net, x):
        x = x.detach().requires_grad_()
        return grad(net(x)[0].sin().sum(), x)[0]

    inputs = [(torch.randn(steps, 3),) for steps in (4, 1, 7)]
    check(With(LAYERS["lstm"](), run), inputs, dynamic={0: {0: "time"}})


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(cell):
    def run(net, x, lengths):
        return flat(net(x[:, 1], net(x[:, 0])))

    check(With(cell(3, 4), with_gradients(run)), batches(), dynamic=AXES)


def centred(x, lengths):
    packed = pack(x, lengths)
    return packed._replace(data=packed.data - packed.data.mean(0))


def sorted_by_hand(x, lengths):
    lengths, order = lengths.sort(descending=True)
    return rnn.pack_padded_sequence(x[order].transpose(0, 1), lengths)[:2]


PACKINGS = {
    "alone": pack,
    "float_lengths": lambda x, n: pack(x, n + 0.5),
    "listed_lengths": lambda x, n: pack(x, n.tolist()),
    "integer_data": lambda x, n: rnn.pad_packed_sequence(pack((9 * x).long(), n), padding_value=-1),
    "sorted": sorted_by_hand,
    "padding_value": lambda x, n: rnn.pad_packed_sequence(centred(x, n), padding_value=7.0),
    "total_length": lambda x, n: rnn.pad_packed_sequence(centred(x, n), True, 2.0, x.size(1)),
    "fixed_total_length": lambda x, n: rnn.pad_packed_sequence(pack(x, n), total_length=12),
}


@pytest.mark.parametrize("name", PACKINGS)
def test_packing(name):
    check(PACKINGS[name], batches(), dynamic=AXES, route="legacy")


def test_packing_through_the_default_call():
    check(PACKINGS["listed_lengths"], batches(), dynamic=AXES, route="default")


@pytest.mark.parametrize("lengths", [[1, 3], [3, 0], [5, 2]])
def test_lengths_that_pytorch_rejects_fail_at_run_time(lengths):
    def run(x, lengths):
        return rnn.pack_padded_sequence(x, lengths, batch_first=True).data

    (args,) = batches([3, 1])
    runtime = session(export(run, args, AXES))
    with pytest.raises(Exception, match="must be positive, sorted"):
        run_file(runtime, (args[0], torch.tensor(lengths)))


def test_sequence_built_by_hand():
    def run(net, data, batch_sizes):
        return rnn.pad_packed_sequence(net(rnn.PackedSequence(data, batch_sizes))[0])

    inputs = [(torch.randn(sum(n), 3), torch.tensor(n)) for n in ([3, 2, 2, 1], [5, 1], [1])]
    check(With(LAYERS["gru"](), run), inputs, dynamic={0: {0: "tokens"}, 1: {0: "time"}})


LISTS = {
    "pad": lambda *xs: rnn.pad_sequence(xs, padding_value=3.0),
    "pad_left": lambda *xs: rnn.pad_sequence(xs, batch_first=True, padding_side="left"),
    "pack": lambda *xs: rnn.pack_sequence(xs, enforce_sorted=False),
    "unpack": lambda *xs: rnn.unpack_sequence(rnn.pack_sequence(xs, enforce_sorted=False)),
}


@pytest.mark.parametrize("name", LISTS)
def test_lists_of_sequences(name):
    inputs = [tuple(torch.randn(n, 2) for n in each) for each in ([2, 5, 3], [4, 1, 6], [1, 1, 1])]
    check(LISTS[name], inputs, dynamic={i: {0: f"length{i}"} for i in range(3)})


def test_equal_lengths_in_a_large_batch():
    def run(net, x, lengths):
        packed = pack(x, lengths)
        # This only passes the export's own check if the example is packed as the graph packs it.
        return packed.data, net(packed)[1]

    (args,) = batches([2, 3, 1, 3] * 8)
    model = With(LAYERS["gru"](), run)
    _, last = run_file(session(export(model, args, AXES)), args)
    assert_close(last, model(*args)[1])
