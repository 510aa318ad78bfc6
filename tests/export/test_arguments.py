"""The arguments of the call mean what they mean to PyTorch's own exporters."""

import io
import os

import onnx
import pytest
import torch
from torch import nn

from helpers import ExportError, assert_close, export, leaf, session

both_calls = pytest.mark.parametrize("dynamo", [True, False])


def slope(x, scale=1):
    x = leaf(x)
    return torch.autograd.grad((x.sin() * scale).sum(), x)[0]


class First(nn.Module):
    def forward(self, inputs):
        return slope(inputs[0])


class Difference(nn.Module):
    def forward(self, x, a, b):
        return slope(x, a - b)


def exported(model, args, dynamo, **options):
    if dynamo:
        return torch.onnx.export(model.eval(), args, **options).model_proto
    file = io.BytesIO()
    torch.onnx.export(model, args, file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def axes_of(proto):
    return {
        x.name: [d.dim_value or None for d in x.type.tensor_type.shape.dim]
        for x in proto.graph.input
    }


def result(proto, **feeds):
    return session(proto).run(None, {name: x.numpy() for name, x in feeds.items()})[0]


@both_calls
def test_a_list_is_one_argument(dynamo):
    x = torch.randn(3, 2)
    assert_close(result(exported(First(), [x], dynamo, input_names=["x"]), x=x), x.cos())


@both_calls
@pytest.mark.parametrize("as_last_dict", [False, True])
def test_keywords_keep_their_names_and_axes_in_any_order(dynamo, as_last_dict):
    x, a, b = torch.randn(3, 4)
    keywords = {"b": b, "a": a[:1]}
    args, options = ((x, keywords), {}) if as_last_dict else ((x,), {"kwargs": keywords})
    axes = {"x": {0: "n"}, "a": {}, "b": {0: "n"}}
    proto = exported(Difference(), args, dynamo, input_names=[*axes], dynamic_axes=axes, **options)
    assert axes_of(proto) == {"x": [None], "a": [1], "b": [None]}
    assert_close(result(proto, x=x, a=a[:1], b=b), x.cos() * (a[:1] - b))


@both_calls
def test_an_entry_of_none_declares_no_axis(dynamo):
    axes = {"x": {0: "n"}, "a": None}
    args = (torch.ones(3), torch.ones(1), torch.ones(1))
    proto = exported(Difference(), args, dynamo, input_names=list("xab"), dynamic_axes=axes)
    assert axes_of(proto) == {"x": [None], "a": [1], "b": [1]}


def test_a_misspelt_key_is_reported():
    options = {"input_names": ["x"], "dynamic_axes": {"X": {0: "n"}}}
    with pytest.warns(UserWarning, match=r"dynamic_axes names \['X'\]"):
        exported(First(), (torch.ones(3, 2),), False, **options)
    with pytest.raises(ExportError, match=r"dynamic_axes names \['X'\]"):
        exported(First(), (torch.ones(3, 2),), True, **options)


@both_calls
def test_an_empty_name_is_the_default_one(dynamo):
    args = tuple(torch.ones(3, 2))
    proto = exported(Difference(), args, dynamo, input_names=["p", "", "q"], output_names=[""])
    assert [*axes_of(proto), proto.graph.output[0].name] == ["p", "a", "q", "output_0"]


@both_calls
def test_without_parameters_a_large_attribute_stays(dynamo, tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.table = nn.Parameter(torch.randn(4096)), torch.randn(4096)

        def forward(self, x):
            return slope(x, self.weight * self.table)

    model, x, path = Scaled().eval(), torch.randn(4096), tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, dynamo=dynamo, export_params=False)
    assert_close(result(onnx.load(path), x=x, weight=model.weight.detach()), model(x))


@both_calls
def test_a_read_only_file_is_kept(dynamo, tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    path.write_text("kept")
    path.chmod(0o444)
    if os.geteuid() == 0:  # No mode stops root.
        monkeypatch.setattr(os, "access", lambda name, mode: os.stat(name).st_mode & 0o200 != 0)
    with pytest.raises(PermissionError):
        torch.onnx.export(First().eval(), (torch.ones(3, 2),), path, dynamo=dynamo)
    assert path.read_text() == "kept"


@both_calls
def test_arguments_that_hold_themselves_are_refused(dynamo):
    inputs = [torch.ones(2)]
    inputs.append(inputs)
    with pytest.raises(ExportError, match="hold themselves"):
        exported(First(), (inputs,), dynamo)


def test_a_sparse_input_is_refused():
    def run(matrix, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((matrix @ x).sin().sum(), x)[0]

    with pytest.raises(ExportError, match="an argument is a sparse tensor"):
        export(run, (torch.eye(3).to_sparse(), torch.ones(3, 2)))
