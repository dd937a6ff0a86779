"""The convolutions of compiled code, against torch's own."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.runtime.backend import convolutions


def pairs(least, most):
    return st.lists(st.integers(least, most), min_size=2, max_size=2)


@given(size=pairs(3, 7), kernel=pairs(1, 3), stride=pairs(1, 3), padding=pairs(0, 2))
def test_a_convolution_as_a_product_has_torchs_result_and_gradients(size, kernel, stride, padding):
    torch.manual_seed(0)
    image, weight, bias = (torch.randn(s).double() for s in ((2, 3, *size), (256, 3, *kernel), 256))
    options = stride, padding, [1, 1], False, [0, 0], 1
    result = torch.ops.aten.convolution(image, weight, bias, *options)
    torch.testing.assert_close(convolutions.forward(image, weight, bias, *options), result)
    arguments = torch.randn_like(result), image, weight, [256], *options, [True] * 3
    expected = torch.ops.aten.convolution_backward(*arguments)
    torch.testing.assert_close(convolutions.backward(*arguments), expected)
