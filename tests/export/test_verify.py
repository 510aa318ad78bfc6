import io
import re

import pytest
import torch
from torch import nn

import onnx_grad_ext
from helpers import Fn, export_values, leaf
from onnx_grad_ext import verify


def slope(self, x):
    x = leaf(x)
    energy = self.net(x).tanh().sum()
    return energy, torch.autograd.grad(energy, x)[0]


def exported(model, args, **options):
    file = io.BytesIO()
    torch.onnx.export(model, args, file, dynamo=False, **options)
    return file


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Fn(slope, net=nn.Linear(3, 4))


@pytest.fixture
def path(model, tmp_path):
    names = {"input_names": ["x"], "output_names": ["energy", "slope"]}
    file = exported(model, (torch.randn(2, 3),), dynamic_axes={"x": {0: "n"}}, **names)
    (tmp_path / "model.onnx").write_bytes(file.getvalue())
    return tmp_path / "model.onnx"


def test_reports_each_output_for_each_input(model, path):
    report = verify(model, path, (torch.randn(5, 3),), (torch.randn(0, 3),))
    assert [(row.inputs, row.output) for row in report.rows] == [
        (k, name) for k in (0, 1) for name in ("energy", "slope")
    ]
    assert all(row.error < 1e-5 for row in report.rows)
    header, *lines = str(report).splitlines()
    assert "max error" in header
    assert [line.split()[-1] for line in lines] == ["ok"] * 4


def test_a_mismatch_raises_with_the_table(model, path):
    model.net.weight.data *= 1.01
    x = torch.randn(5, 3)
    with pytest.raises(AssertionError, match=r"slope .* MISMATCH"):
        verify(model, str(path), (x,))
    assert verify(model, path, (x,), tolerance=0.1).rows[1].error > 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda energy, slope: energy, "2 outputs, where the model gives 1"),
        (lambda energy, slope: (energy, slope[:1]), r"float32\[2, 3\], where .* float32\[1, 3\]"),
        (lambda energy, slope: (energy.double(), slope), r"where the model gives float64\[\]"),
        (lambda energy, slope: (energy * torch.nan, slope), "NaNs or infinities"),
    ],
)
def test_other_differences(model, path, change, message):
    with pytest.raises(AssertionError, match=message):
        verify(lambda x: change(*model(x)), path, (torch.randn(2, 3),))


def test_small_outputs_are_judged_at_their_own_scale():
    args = (torch.linspace(1, 2, 5),)
    file = exported(Fn(lambda x: x * 1e-7), args)
    assert verify(lambda x: x / 1e7, file, args).rows
    with pytest.raises(AssertionError):
        verify(lambda x: x * 1.1e-7, file, args)


def test_a_size_that_the_file_rejects_is_a_mismatch(model):
    file = exported(model, (torch.randn(2, 3),))
    with pytest.raises(AssertionError, match="invalid dimensions"):
        verify(model, file, (torch.randn(4, 3),))


def test_integers_must_be_equal_and_nans_may_be():
    model = Fn(lambda x, n: (x.log(), n + 1))
    args = (torch.tensor([-1.0, 0.0, 2.0]), torch.tensor([2**60]))
    file = exported(model, args)
    assert len(verify(model, file, args).rows) == 2
    with pytest.raises(AssertionError):
        verify(lambda x, n: (x.log(), n + 2), file, args)


def test_nested_unused_and_constant_arguments():
    model = Fn(lambda unused, pair, scale, mode: {"y": (pair[0] - pair[1]) * len(mode) * scale})
    args = (torch.randn(5), [torch.randn(2), torch.randn(2)], 0.5, "abc")
    assert len(verify(model, exported(model, args), args).rows) == 1


def test_leaves_a_training_model_unchanged():
    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.net(x.mul_(2)).sin().sum()
        loss.backward()
        self.optimizer.step()
        return loss

    torch.manual_seed(0)
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
    model = Fn(step, net=net, optimizer=torch.optim.Adam(net.parameters())).train()
    x = torch.randn(6, 3)
    with onnx_grad_ext.options(state="io"):
        file = exported(model, (x,), training=torch.onnx.TrainingMode.PRESERVE)
    before = {name: value.clone() for name, value in {**model.state_dict(), "x": x}.items()}

    report = verify(model, file, (x,), (torch.ones(6, 3).cumsum(0),))
    assert "net.1.weight.next" in [row.output for row in report.rows]
    torch.testing.assert_close({**model.state_dict(), "x": x}, before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model.optimizer.state


def test_mistakes_in_the_call(model, path):
    with pytest.raises(TypeError, match="needs inputs"):
        verify(model, path)
    with pytest.raises(TypeError, match="not a Tensor"):
        verify(model, path, torch.randn(2, 3))
    with pytest.raises(FileNotFoundError):
        verify(model, path.with_name("missing.onnx"), (torch.randn(2, 3),))
    with pytest.raises(ValueError, match="cannot tell which"):
        verify(lambda x, y: model(x), path, (torch.randn(2, 3), torch.randn(2, 3)))


def test_it_says_where_it_has_aligned_signs_or_ties():
    def model(x):
        return torch.linalg.eigh(x.T @ x).eigenvectors, x.flatten().repeat(9).topk(20).indices

    torch.manual_seed(0)
    x = torch.randn(5, 4)
    file = io.BytesIO(export_values(model, (x,)).SerializeToString())
    report = onnx_grad_ext.verify(model, file, (x,))
    assert [each.split()[0] for each in report.rows[0].aligned] == ["signs", "ties"]
    assert re.search(r"given the file's signs at \S*test_verify.py:\d+ in model", repr(report))
    file = io.BytesIO(export_values(torch.argsort, (x,)).SerializeToString())
    assert onnx_grad_ext.verify(torch.argsort, file, (x,)).rows[0].aligned == ()
