"""Without gradients, attention layers take fast paths that give other values.

Those are the operators _transformer_encoder_layer_fwd and _native_multi_head_attention.
"""

import pytest
import torch
from torch import nn

import onnx_grad_ext
from helpers import Fn, check_values

DYNAMIC = {0: {0: "n", 1: "t"}, 1: {0: "n", 1: "t"}}
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def inputs():
    """Padded at the end, in the middle, and throughout."""
    torch.manual_seed(0)
    masks = [[0, 0, 0], [0, 1, 1]], [[0, 1, 0, 1], [0, 0, 0, 1]], [[0, 1], [1, 1], [0, 0]]
    return [(torch.randn(len(m), len(m[0]), 8), torch.tensor(m).bool()) for m in masks]


def layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 6, batch_first=True, **options)


def check_without_gradients(function, module):
    model = Fn(torch.no_grad()(lambda self, *args: function(self.module, *args)), module=module)
    with onnx_grad_ext.options(strict=True):
        check_values(model, inputs(), DYNAMIC)


@pytest.mark.parametrize(
    "options", [{}, {"mask_check": False}, {"enable_nested_tensor": False}, {"norm": nn.Tanh()}]
)
def test_a_padded_encoder(options):
    encoder = nn.TransformerEncoder(layer(), 2, **options)
    check_without_gradients(lambda net, x, pad: net(x, src_key_padding_mask=pad), encoder)


def test_with_gradients_the_padding_is_not_zeroed():
    encoder = nn.TransformerEncoder(layer(), 1)
    model = Fn(lambda self, x, pad: self.net(x, src_key_padding_mask=pad), net=encoder)
    check_values(model, inputs(), DYNAMIC)


def test_a_layer_reads_a_bias_as_a_mask():
    def biased(net, x, pad):
        return net(x, x[0, :, :1].expand(-1, x.shape[1]).triu(1), pad.float())

    check_without_gradients(biased, layer(norm_first=True, activation="gelu"))


@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}])
def test_attention(options):
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    check_without_gradients(lambda net, x, pad: net(x, x, x, pad, **options), attention)
