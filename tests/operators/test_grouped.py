"""grouped_mm, whose groups the data decides. Eager PyTorch wants sizes that are multiples of 4."""

import pytest
import torch

from helpers import check_gradients, export_values, run, session

pytestmark = pytest.mark.skipif(
    not hasattr(torch.nn.functional, "grouped_mm"), reason="this release has it for CUDA only"
)
#: The shapes of both operands, where m is the jagged axis.
FORMS = {
    "rows": (("m", 4), (3, 4, 8)),
    "columns": ((3, 8, 4), (4, "m")),
    "inner": ((4, "m"), ("m", 8)),
}


def product(a, b, ends):
    return torch._grouped_mm(a, b, ends)


def inputs_for(form, *all_ends):
    torch.manual_seed(0)
    inputs = [
        (
            *(torch.randn([ends[-1] if n == "m" else n for n in shape]) for shape in FORMS[form]),
            torch.tensor(ends, dtype=torch.int32),
        )
        for ends in all_ends
    ]
    return inputs, {i: {x.index("m"): "m"} for i, x in enumerate(FORMS[form]) if "m" in x}


@pytest.mark.parametrize("form", FORMS)
def test_two_derivatives(form):
    check_gradients(product, *inputs_for(form, [4, 8, 16], [12, 12, 20], [0, 4, 4]))


def test_a_batch():
    check_gradients(torch._grouped_mm, [(torch.randn(2, 4, 8), torch.randn(2, 8, 4))])


def test_offsets_that_fall():
    inputs, dynamic = inputs_for("rows", [4, 8, 16], [8, 4, 16])
    with pytest.raises(Exception, match="must not fall"):
        run(session(export_values(product, inputs[0], dynamic)), inputs[1])
