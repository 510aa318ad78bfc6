"""What `Dim` declares, the report, and the arguments that PyTorch's own exporter reads."""

import onnx
import pytest
import torch
from onnxscript import opset20
from torch.autograd import grad
from torch.export import Dim

from helpers import ExportError, Fn, assert_close, export, leaf, operator_types, run, session


def slope_of(function):
    def slope(x, *others):
        x = leaf(x)
        return grad(function(x, *others).sin().sum(), x)[0]

    return Fn(slope)


def exported(model, args, *shapes, **options):
    return torch.onnx.export(model, args, dynamic_shapes=(shapes,) if shapes else None, **options)


def dynamic_axes(program):
    return [not isinstance(size, int) for size in program.model.graph.inputs[0].shape]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * len("-" * x.shape[1]),
        lambda x: x * [1.0, 2, 3, 4, 5][x.shape[1]],
        lambda x: x * float(f"{x.shape[1] / 3}"),
    ],
)
def test_auto_fixes_only_the_axes_that_must_be(function):
    model, x = slope_of(function), torch.randn(5, 4, 3)
    program = exported(model, (torch.randn(3, 4, 2),), dict.fromkeys(range(3), Dim.AUTO))
    assert dynamic_axes(program) == [True, False, True]
    assert_close(program(x)[0].numpy(), model(x))


N = Dim("n", min=3, max=8)


@pytest.mark.parametrize(
    ("dim", "condition", "inside", "outside"),
    [
        (N, lambda n: n > 8, 8, 9),
        (N, lambda n: n == 1, 3, 1),
        (N, lambda n: (n * n - 1) // 2 <= 31, 8, 9),
        (Dim.DYNAMIC(max=8), lambda n: n + 1 >= 10, 2, 11),
        (2 * Dim("half"), lambda n: n % 2 == 0, 10, 5),
    ],
)
def test_a_declaration_settles_a_branch(dim, condition, inside, outside):
    model = slope_of(lambda x: x.cos() if condition(len(x)) else x.exp())
    program = exported(model, (torch.randn(4),), {0: dim})
    assert "If" not in operator_types(program.model_proto)
    x = torch.randn(inside)
    assert_close(program(x)[0].numpy(), model(x))
    with pytest.raises(Exception, match="as declared"):
        program(torch.randn(outside))


def test_a_branch_inside_the_range_stays():
    model = slope_of(lambda x: x.cos() if len(x) > 5 else x.exp())
    program = exported(model, (torch.randn(4),), {0: N})
    for x in (torch.randn(5), torch.randn(6)):
        assert_close(program(x)[0].numpy(), model(x))


def test_a_size_that_is_derived_from_another():
    model = slope_of(lambda x, y: x * y[::2] if len(y) == 2 * len(x) else x)
    program = exported(model, (torch.randn(3), torch.randn(6)), {0: N}, {0: 2 * N})
    assert "If" not in operator_types(program.model_proto)
    args = torch.randn(5), torch.randn(10)
    assert_close(program(*args)[0].numpy(), model(*args))
    with pytest.raises(Exception, match="as declared"):
        program(torch.randn(5), torch.randn(9))


@pytest.mark.parametrize(("sizes", "problem"), [((9, 18), "between 3 and 8"), ((3, 8), r"2\*n")])
def test_an_example_against_its_declaration(sizes, problem):
    with pytest.raises(ExportError, match=problem):
        exported(slope_of(lambda x, _: x), tuple(map(torch.randn, sizes)), {0: N}, {0: 2 * N})


@pytest.mark.parametrize("function", [lambda x, y: x * y.mean(), lambda x, y: x * y])
def test_axes_of_one_name_must_be_equal(function):
    axes = {0: {0: "n"}, 1: {0: "n"}}
    runtime = session(export(slope_of(function), tuple(torch.randn(2, 3)), axes))
    with pytest.raises(Exception, match="axes of one name are equal: 'n'"):
        run(runtime, (torch.randn(1), torch.randn(4)))


@pytest.mark.skipif(not hasattr(torch.onnx, "ExportableModule"), reason="this PyTorch has none")
def test_exportable_module():
    class Exportable(torch.onnx.ExportableModule):
        def forward(self, x, *, scale):
            return slope_of(lambda x: x * scale)(x)

        def example_arguments(self):
            return (torch.randn(3, 4),), {"scale": torch.tensor(2.0)}

        def dynamic_shapes(self):
            return {"x": {0: "n"}, "scale": None}

        def output_names(self):
            return ["slope"]

    program = Exportable().eval().to_onnx()
    assert dynamic_axes(program) == [True, False]
    assert program.model.graph.outputs[0].name == "slope"


@pytest.mark.filterwarnings("ignore:onnx_grad_ext.*run time")
def test_the_report(tmp_path):
    model, folder = slope_of(lambda x: x * len("-" * len(x))), tmp_path / "new"
    options = {"report": True, "artifacts_dir": folder, "input_names": ["<b>|`x"]}
    exported(model, (torch.randn(3),), {0: "rows"}, **options)
    (page,) = folder.iterdir()
    text = page.read_text()
    assert "| `` <b>\\|`x `` | float | ` [rows] ` |" in text
    assert "| Cos | 1 |" in text
    assert "rows == 3" in text and "test_declarations.py:" in text
    assert "| ` on the example ` | ` output_0 ` |" in text


def test_the_report_of_a_refusal(tmp_path):
    model = slope_of(lambda x: torch.linalg.eigvals(x).abs())
    with pytest.raises(ExportError) as raised:
        exported(model, (torch.randn(3, 3),), report=True, artifacts_dir=tmp_path)
    (page,) = tmp_path.iterdir()
    assert str(raised.value).splitlines()[0] in page.read_text()


def test_a_translation_of_a_built_in_operator():
    table = {torch.ops.aten.softplus.default: lambda x, *_, **__: opset20.Softplus(x)}
    model, x = slope_of(torch.nn.functional.softplus), torch.randn(3)
    program = exported(model, (x,), custom_translation_table=table)
    assert "Softplus" in operator_types(program.model_proto)
    assert_close(program(x)[0].numpy(), model(x))


@pytest.mark.parametrize(
    "options",
    [
        {"profile": True},
        {"dump_exported_program": True},
        {"dynamo": False, "export_modules_as_functions": True},
        {"dynamo": False, "autograd_inlining": False},
        {"dynamo": False, "operator_export_type": torch.onnx.OperatorExportTypes.ONNX_ATEN},
    ],
)
def test_what_cannot_be_done_is_warned_of(options, tmp_path):
    with pytest.warns(UserWarning, match=f"^onnx_grad_ext: {list(options)[-1]} has no effect"):
        torch.onnx.export(slope_of(torch.exp), (torch.randn(3),), tmp_path / "m.onnx", **options)


def test_the_program_can_be_called_optimised_and_saved(tmp_path):
    model, x = slope_of(lambda x: x.softmax(0)), torch.randn(6)
    program = exported(model, (torch.randn(3),), {0: "n"})
    program.optimize()
    program.save(tmp_path / "m.onnx")
    assert_close(program(x)[0].numpy(), model(x))
    assert_close(
        session(onnx.load(tmp_path / "m.onnx")).run(None, {"args_0": x.numpy()})[0], model(x)
    )
