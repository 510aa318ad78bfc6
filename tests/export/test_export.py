"""The two export calls: their arguments, and what an export leaves behind."""

import dataclasses
import gc
import io
import re
import sys
import threading

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.export import Dim

import onnx_grad_ext
from helpers import (
    ROUTES,
    ExportError,
    Fn,
    assert_close,
    check,
    export,
    export_values,
    leaf,
    run,
    session,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Slope(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        self.eval()

    def forward(self, x, scale=None, *, power=2):
        x = leaf(x)
        y = self.net(x if scale is None else x * scale)
        return y, grad((y**power).sum(), x)[0]


def axes_of(value):
    return [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]


def saved(model, args, path, route, **options):
    torch.onnx.export(model, args, path, dynamo=route == "default", verbose=False, **options)
    return onnx.load(path)


@pytest.mark.parametrize("route", ROUTES)
def test_gradient_at_other_sizes(route):
    check(Slope(), [(torch.randn(n, 3),) for n in (2, 5, 1, 0)], {0: {0: "n"}}, route)


@pytest.mark.parametrize("route", ROUTES)
def test_ordinary_model_is_exported_byte_for_byte(route, tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU()).eval()
    files = []
    for context in (onnx_grad_ext.options(), onnx_grad_ext.disabled()):
        with context:
            proto = saved(model, (torch.ones(1, 1, 5, 5),), tmp_path / "model.onnx", route)
        files.append(proto.SerializeToString())
    assert files[0] == files[1]
    assert proto.producer_name == "pytorch"


def test_disabled_gives_pytorchs_own_failure():
    model = Fn(lambda self, x: self.inner(x), inner=Slope())
    with onnx_grad_ext.disabled(), pytest.raises(RuntimeError) as raised:
        export(model, (torch.randn(2, 3),), route="default")
    assert not isinstance(raised.value, ExportError)


def test_what_pytorch_cannot_export_is_taken_over_from_the_same_state():
    def halving(self, x):
        self.calls.append(1)
        while x.sum() > 1:
            x = x / 2
        return x

    model = Fn(halving, calls=[])
    check(model, [(torch.ones(3),), (torch.full((3,), 99.0),)], route="default")
    assert model.calls == []
    check(torch.linalg.eigvalsh, [(torch.eye(2),)], route="legacy")


def test_if_neither_can_export_the_error_is_pytorchs_own():
    with pytest.raises(torch.onnx.errors.UnsupportedOperatorError) as raised:
        export(torch.poisson, (torch.eye(2),), route="legacy")
    assert "cannot export aten::poisson" in raised.value.__notes__[-1]


FROZEN = [
    (lambda self, x: x * 2 if x.sum().item() > 0 else -x, "test_export.py.*always=True"),
    (lambda self, x: self.h.add_(x) * 2, "state='io'"),
    (lambda self, x: x * 2 if self.h.sum() > 0 else torch.randn_like(x), None),
    (lambda self, x: setattr(self, "last", x) or x + 1, None),
]


@pytest.mark.parametrize(("forward", "said"), FROZEN)
def test_one_line_says_what_pytorchs_own_file_freezes(forward, said, tmp_path, recwarn):
    proto = saved(Fn(forward, h=torch.zeros(3)), (torch.ones(3),), tmp_path / "m.onnx", "legacy")
    ours = [str(x.message) for x in recwarn if "onnx_grad_ext" in str(x.message)]
    assert proto.producer_name == "pytorch" and len(ours) == bool(said)
    assert all(re.search(said, each) for each in ours)


@pytest.mark.parametrize("route", ROUTES)
def test_names_keywords_and_dynamic_axes(route, tmp_path):
    model, x, scale = Slope(), torch.randn(2, 3), torch.randn(3)
    proto = saved(
        model,
        (x,),
        tmp_path / "model.onnx",
        route,
        kwargs={"scale": scale},
        input_names=["points", "factor"],
        output_names=["value", "slope"],
        dynamic_axes={"points": {0: "batch"}, "slope": {0: "rows"}},
        opset_version=18,
    )
    assert [(v.name, axes_of(v)) for v in proto.graph.input] == [
        ("points", ["batch", 3]),
        ("factor", [3]),
    ]
    assert [(v.name, axes_of(v)) for v in proto.graph.output] == [
        ("value", ["batch", 1]),
        ("slope", ["rows", 3]),
    ]
    assert [entry.version for entry in proto.opset_import] == [18]
    x, scale = torch.randn(7, 3), torch.randn(3)
    (got,) = session(proto).run(["slope"], {"points": x.numpy(), "factor": scale.numpy()})
    assert_close(got, model(x, scale)[1])


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (({0: Dim("rows")},), ["rows", 3]),
        ({"x": {0: "rows"}}, ["rows", 3]),
        ({"x": [Dim.DYNAMIC, Dim.STATIC]}, ["x_dim0", 3]),
        (({0: Dim.AUTO},), ["x_dim0", 3]),
        ((None,), [2, 3]),
    ],
)
def test_forms_of_dynamic_shapes(shapes, expected):
    program = torch.onnx.export(Slope(), (torch.randn(2, 3),), dynamic_shapes=shapes, verbose=False)
    assert isinstance(program, torch.onnx.ONNXProgram)
    assert [(v.name, axes_of(v)) for v in program.model_proto.graph.input] == [("x", expected)]


def test_an_automatic_axis_is_fixed_where_the_model_needs_it():
    def rows(x):
        x = leaf(x)
        first, second = x.unbind()
        return grad(first.prod() + second.sum(), x)

    program = torch.onnx.export(Fn(rows), (torch.ones(2, 3),), dynamic_shapes=(({0: Dim.AUTO},),))
    assert axes_of(program.model_proto.graph.input[0]) == [2, 3]


def test_a_python_number_is_an_input_with_dynamo_false(tmp_path):
    def scaled(x, factor):
        x = leaf(x)
        return grad((x * factor).sin().sum(), x)[0] / (factor + 1)

    x = torch.randn(4)
    proto = saved(Fn(scaled), (x, 0.5), tmp_path / "m.onnx", "legacy", input_names=["in0", "in1"])
    (got,) = run(session(proto), (x, torch.tensor(3.0, dtype=torch.float64)))
    assert_close(got, scaled(x, 3.0))


def test_external_data(tmp_path):
    model = Slope()
    model.net = nn.Linear(3, 4096)
    x = torch.randn(2, 3)
    saved(model, (x,), tmp_path / "model.onnx", "default", input_names=["in0"])
    assert (tmp_path / "model.onnx.data").stat().st_size >= 3 * 4096 * 4
    assert_close(run(onnxruntime.InferenceSession(tmp_path / "model.onnx"), (x,))[1], model(x)[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset_version": 7}, "opset_version=7"),
        ({"input_names": ["a", "b"]}, "2 input names"),
        ({"output_names": ["a", "a"]}, "repeat"),
        ({"input_names": ["a"], "dynamic_axes": {"a": {4: "n"}}}, "no axis 4"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ExportError, match=message):
        torch.onnx.export(Slope(), (torch.ones(2, 3),), io.BytesIO(), dynamo=False, **options)


def test_bad_options():
    with pytest.raises(ValueError, match="state"):
        onnx_grad_ext.options(state="keep")
    with pytest.raises(TypeError, match="check"):
        onnx_grad_ext.options(check="no")


def test_tensors_in_an_opaque_argument_are_refused():
    @dataclasses.dataclass
    class Pair:
        x: torch.Tensor

    def slope(pair):
        x = leaf(pair.x)
        return grad(x.sin().sum(), x)

    with pytest.raises(ExportError, match="Pair holds tensors"):
        torch.onnx.export(Fn(slope), (Pair(torch.ones(2)),), io.BytesIO(), dynamo=False)


def eigenvalues(x):
    x = leaf(x)
    return grad(torch.linalg.eigvals(x.T @ x).real.sum(), x)


@pytest.mark.parametrize("route", ROUTES)
def test_a_refusal_names_operator_and_line_and_leaves_no_file(route, tmp_path):
    with pytest.raises(ExportError, match=r"(?s)eigvals.*test_export\.py:\d+ in eigenvalues.*\n\w"):
        saved(Fn(eigenvalues), (torch.randn(3, 3),), tmp_path / "model.onnx", route)
    assert not list(tmp_path.iterdir())
    check(Slope(), [(torch.randn(2, 3),)], route=route)


def test_an_unsupported_operator_that_no_output_needs_is_no_obstacle():
    def slope(x):
        x = leaf(x)
        torch.linalg.eigvals(x @ x.T)
        return grad(x.sin().sum(), x)

    check(slope, [(torch.randn(3, 3),), (torch.randn(3, 3),)], route="legacy")


@pytest.mark.parametrize("seed", range(4))
def test_rounding_does_not_fail_the_self_check(seed):
    def cancelling(x):
        x = leaf(x)
        normalised = nn.functional.layer_norm(x * 1e-3 + 1e3, (64,))
        return grad(x.softmax(1).sum(), x), grad(normalised.square().sum(), x)

    torch.manual_seed(seed)
    assert len(export(cancelling, (10 * torch.randn(8, 64),)).graph.output) == 2


def global_state():
    return (
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        gc.isenabled(),
        torch.jit.is_tracing(),
        torch.onnx.is_in_onnx_export(),
        torch.backends.mha.get_fastpath_enabled(),
        sorted(vars(torch.Tensor)),
        dict(nn.modules.module._global_buffer_registration_hooks),
        [len, max, torch.tensor, torch.autograd._engine_run_backward, nn.Module._call_impl],
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("fails", [False, True])
def test_an_export_leaves_everything_as_it_was(route, fails):
    def step(self, x):
        self.calls += 1
        self.log.append("called")
        self.net.bias.requires_grad_(False)
        x += torch.rand_like(x)
        self.net(x).square().sum().backward()
        self.net.weight.data = self.net.weight.data - self.net.weight.grad
        return eigenvalues(x) if fails else self.net.weight.grad

    model = Fn(step, net=nn.Linear(3, 3), log=[])
    model.register_buffer("calls", torch.zeros(()))
    stale = model.net.weight.grad = torch.ones(3, 3)
    x = torch.randn(3, 3)
    before = global_state(), x.tolist(), [t.tolist() for t in model.state_dict().values()]
    with pytest.raises(ExportError) if fails else pytest.warns(UserWarning, match="net.weight"):
        export(model, (x,), route=route)
    assert (global_state(), x.tolist(), [t.tolist() for t in model.state_dict().values()]) == before
    assert model.net.weight.grad is stale
    assert stale.eq(1).all()
    assert (model.log, model.net.bias.requires_grad, model.net.bias.grad) == ([], True, None)


def test_threads_export_at_once_beside_eager_code():
    models, protos = [Slope() for _ in range(3)], {}
    x = torch.randn(2, 3)

    def work(k):
        protos[k] = io.BytesIO()
        torch.onnx.export(models[k], (x,), protos[k], dynamo=False, input_names=["in0"])

    threads = [threading.Thread(target=work, args=(k,)) for k in range(3)]
    bystander = Slope()
    expected = bystander(x)[1]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert torch.equal(bystander(x)[1], expected)
    for k, model in enumerate(models):
        proto = onnx.load_from_string(protos[k].getvalue())
        assert_close(run(session(proto), (x,))[1], model(x)[1])


def test_nodes_are_named_after_their_modules():
    names = [node.name for node in export(Slope(), (torch.randn(2, 3),)).graph.node]
    assert any("net" in name and "grad" in name.lower() for name in names)
    assert any("net" in name and "grad" not in name.lower() for name in names)


def test_a_long_chain_takes_no_stack():
    def chain(x):
        y = x = leaf(x)
        for _ in range(3 * sys.getrecursionlimit()):
            y = y.sin()
        return grad(y.sum(), x)

    assert len(export(chain, (torch.randn(2),)).graph.node) > 3 * sys.getrecursionlimit()


def test_a_compiled_module_is_recorded_eagerly():
    model = Slope()
    model.net = torch.compile(model.net, backend="eager")
    args = (torch.randn(2, 3),)
    assert_close(run(session(export(model, args, route="legacy")), args)[1], model(*args)[1])


def test_a_lazy_module_must_have_run():
    model = Slope()
    model.net = nn.LazyLinear(2)
    with pytest.raises(ExportError, match="no weights yet"):
        export_values(model, (torch.randn(2, 3),))
