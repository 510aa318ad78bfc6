"""What saves memory keeps the values, and does save it in the graph that ONNX Runtime runs."""

import json
import math
import random

import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from helpers import Fn, check, check_gradients, export, leaf, operator_types, run, session

ROWS = {0: {0: "n"}}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def input_gradient(network, score=torch.sum):
    def function(self, x):
        x = leaf(x)
        return grad(score(self.network(x)), x)[0]

    return Fn(function, network=network.requires_grad_(False))


def peak_bytes(proto, args, folder):
    """The most bytes that are alive at once, from the runtime's profile of its optimised graph."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    runtime = ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    run(runtime, args)
    with open(runtime.end_profiling()) as file:
        events = json.load(file)
    nodes = {f"{n.name}_kernel_time": n for n in onnx.load(folder / "optimised.onnx").graph.node}
    steps = [(nodes[e["name"]], e["args"]) for e in events if e["name"] in nodes]
    owners, spans = {}, {}
    for step, (node, facts) in enumerate(steps):
        for name in set(node.input) & set(owners):
            spans[owners[name]][1] = step
        if node.op_type == "Reshape" and node.input[0] in owners:
            owners[node.output[0]] = owners[node.input[0]]
        else:
            owners[node.output[0]] = node.output[0]
            spans[node.output[0]] = [step, step, int(facts["output_size"])]
    return max(
        sum(size for first, last, size in spans.values() if first <= step <= last)
        for step in range(len(steps))
    )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.Linear(256, 3 * 256)
        self.mix = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256))

    def forward(self, x):
        q, k, v = self.heads(x).unflatten(2, (3, 16, 16)).permute(2, 0, 3, 1, 4)
        return x + self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def normalised_convolutions(depth):
    layer = lambda: (nn.Conv2d(48, 48, 3, padding=1), nn.GroupNorm(4, 48), nn.SiLU())
    return nn.Sequential(*(part for _ in range(depth) for part in layer()))


@pytest.mark.parametrize("dynamic", [ROWS, None], ids=["dynamic", "fixed"])
def test_a_layer_keeps_one_tensor_rather_than_three(dynamic, tmp_path):
    inputs = [(torch.randn(n, 48, 24, 24),) for n in ((4, 1, 0) if dynamic else (4,))]
    model = input_gradient(normalised_convolutions(8), lambda y: y.square().sum())
    proto = check(model, inputs, dynamic)
    assert peak_bytes(proto, inputs[0], tmp_path) < (8 + 7) * inputs[0][0].nbytes


def test_attention_weights_are_not_kept(tmp_path):
    sizes = [(2, 128), (1, 1), (3, 7)]
    inputs = [(torch.randn(*each, 256),) for each in sizes]
    model = input_gradient(nn.Sequential(*(Attention() for _ in range(6))))
    proto = check(model, inputs, {0: {0: "batch", 1: "length"}})
    assert operator_types(proto).count("Softmax") > 6
    weights, features = 4 * 2 * 16 * 128 * 128, inputs[0][0].nbytes
    assert peak_bytes(proto, inputs[0], tmp_path) < 6 * (weights + 5 * features)


def test_a_small_graph_computes_nothing_twice():
    proto = export(input_gradient(normalised_convolutions(8)), (torch.randn(1, 48, 4, 4),))
    assert operator_types(proto).count("Sigmoid") == 8


def layered(activation, depth=6, width=512):
    layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def function(self, x):
        for layer in self.layers:
            x = activation(layer(x))
        return x

    return Fn(function, layers=layers)


def test_a_value_that_is_compared_with_its_maximum_is_kept():
    # The runtime fuses the first SiLU and not the second, so they would round differently.
    def activation(x):
        y = F.silu(x)
        return F.silu(y / y.amax(1, keepdim=True))

    check(input_gradient(layered(activation)), [(torch.randn(n, 512),) for n in (256, 3)], ROWS)


def test_random_numbers_are_not_drawn_again():
    def function(self, x):
        x = leaf(x)
        noise = [torch.rand_like(x) for _ in range(6)]
        y = sum(self.layer(F.silu(x * each.sin())).sum() for each in noise)
        return grad(y, x)[0], torch.stack(noise)

    model, x = Fn(function, layer=nn.Linear(512, 512)), leaf(torch.randn(256, 512))
    slope, noise = run(session(export(model, (x.detach(),), ROWS)), (x,))
    (expected,) = grad(model.layer(F.silu(x * torch.tensor(noise).sin())).sum(), x)
    torch.testing.assert_close(torch.tensor(slope), expected, rtol=1e-4, atol=1e-4)


ACTIVATIONS = [
    F.silu,
    F.gelu,
    F.mish,
    F.softplus,
    lambda x: x * x.tanh(),
    lambda x: x.sin() * x.sigmoid(),
    lambda x: x * (4 * x).softmax(1),
    lambda x: x.relu() + x.cos(),
    lambda x: F.layer_norm(x, (512,)) * x.sigmoid(),
    lambda x: (x.unflatten(1, (16, 32)).mT.tanh() * 2).flatten(1) * x,
    lambda x: x[torch.arange(x.size(0)) // 2].erf() * x,
    lambda x: x.sigmoid() * x - x.logsumexp(1, keepdim=True) / 8,
]


@pytest.mark.parametrize("seed", range(8))
def test_random_networks(seed):
    choices = random.Random(seed)
    layers = [layered(choices.choice(ACTIVATIONS), depth=1) for _ in range(6)]
    network = nn.Sequential(*layers).to(choices.choice([torch.float32, torch.float64]))
    weight = layers[0].layers[0].weight

    def function(self, x):
        x = leaf(x)
        y = self.network(x)
        found = grad(y.square().sum(), [x, self.network[1].layers[0].weight], create_graph=True)
        return (y, *found, *(grad(found[0].square().sum(), x) if seed % 2 else ()))

    inputs = [(torch.randn(n, 512, dtype=weight.dtype),) for n in (256, 1, 0)]
    check(Fn(function, network=network), inputs, ROWS, opset_version=choices.choice([13, 20]))


def test_weight_gradients_do_not_wait_for_the_whole_backward_pass(tmp_path):
    def function(self, x):
        return grad(self.network(x).sum(), [layer.weight for layer in self.network.layers])

    args = (torch.randn(2048, 32),)
    proto = check(Fn(function, network=layered(torch.tanh, depth=10, width=32)), [args], ROWS)
    assert peak_bytes(proto, args, tmp_path) < (10 + 5) * args[0].nbytes


@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (3, 1, 0), (5, 3, 2)])
def test_relu_masks_the_gradient_of_the_pooling_after_it(window):
    pooled = lambda x: F.max_pool2d(x.relu(), *window)
    # Whole numbers, for ties and zeros.
    inputs = [(torch.randint(-3, 2, (n, 3, 9, 8)).float(),) for n in (2, 1)]
    check_gradients(pooled, inputs, ROWS)

    proto = onnx.shape_inference.infer_shapes(export(input_gradient(Fn(pooled)), inputs[0]))
    shapes = {v.name: v.type.tensor_type.shape.dim for v in proto.graph.value_info}
    (mask,) = (node.output[0] for node in proto.graph.node if node.op_type == "LessOrEqual")
    assert math.prod(d.dim_value for d in shapes[mask]) == pooled(*inputs[0]).numel()


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (5, 2), "stride": 2, "dilation": (1, 2), "padding": (0, 2), "groups": 2},
    ],
)
def test_large_patches_are_gathered_a_row_at_a_time(options):
    def function(self, x):
        return grad(self.layer(x).square().sum(), self.layer.weight)

    layer = nn.Conv2d(32, 16, **options)
    inputs = [(torch.randn(n, 32, side, 21),) for n, side in ((2, 20), (1, 9), (0, 7))]
    proto = check(Fn(function, layer=layer), inputs, {0: {0: "n", 2: "height"}})
    assert operator_types(proto).count("MatMul") == layer.kernel_size[0]
