import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import register_flop_formula

from benchmarks.harness.flop_cases import CASES, ENCODER, encoder, x
from orchestrator import count_flops, register_flops

aten = torch.ops.aten
small = st.integers(1, 5)


@pytest.mark.parametrize("name", CASES)
def test_derived_cases_are_exact(name, device):
    case = CASES[name]
    with torch.device(device):
        count = count_flops(case.runner())
    assert (count.model, count.executed) == (case.flops, case.executed or case.flops)
    assert count.uncounted == []


@pytest.mark.parametrize("name", [name for name in CASES if name != "grouped mm"])
@pytest.mark.parametrize("setting", ["meta", "autocast", "inference"])
def test_counts_do_not_depend_on_device_precision_or_mode(name, setting):
    case = CASES[name]
    context = {
        "meta": torch.device("meta"),
        "autocast": torch.autocast("cpu", enabled="LSTM" not in name and "Bil" not in name),
        "inference": torch.inference_mode(not case.backward),
    }[setting]
    with context:
        assert count_flops(case.runner()).model == case.flops


@given(st.integers(1, 3), small, small, small, small, small, st.booleans(), st.booleans())
def test_convolutions(dims, batch, groups, ins, outs, kernel, transposed, input_needs_grad):
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    conv = kind(groups * ins, groups * outs, kernel, stride=2, groups=groups)
    side = kernel + 3
    images = x(batch, groups * ins, *[side] * dims, grad=input_needs_grad)
    positions = (side if transposed else (side - kernel) // 2 + 1) ** dims
    forward = 2 * batch * positions * groups * ins * outs * kernel**dims
    assert count_flops(lambda: conv(images)).model == forward
    assert count_flops(lambda: conv(images).sum().backward()).model == forward * (
        2 + input_needs_grad
    )


@given(st.lists(small, max_size=2), small, small, small)
def test_products(batch, rows, inner, columns):
    a, b = x(*batch, rows, inner, grad=True), x(inner, columns, grad=True)
    expected = 2 * math.prod(batch) * rows * inner * columns
    assert count_flops(lambda: (a @ b).sum().backward()).model == 3 * expected
    assert count_flops(lambda: F.linear(a, b.t())).model == expected


@given(small, small, small, small, small, st.tuples(*[st.booleans()] * 3).filter(any))
def test_fused_attention_counts_as_its_plain_products(batch, shared, group, queries, keys, needs):
    shapes = [(batch, shared * group, queries, 8), *[(batch, shared, keys, 8)] * 2]
    q, k, v = (x(*shape, grad=grad) for shape, grad in zip(shapes, needs, strict=True))
    product = 2 * batch * shared * group * queries * keys * 8
    products = 2 + sum(needs) + (needs[0] or needs[1])
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(backend):
            count = count_flops(
                lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True).sum().backward()
            )
        assert count.model == products * product


@given(small, small, small, small, st.integers(1, 2), st.booleans(), st.booleans())
def test_fused_lstm_counts_as_the_unfused_one(steps, batch, ins, hidden, layers, both_ways, grad):
    lstm = nn.LSTM(ins, hidden, layers, bidirectional=both_ways)
    sequence = x(steps, batch, ins, grad=grad)
    ways = 1 + both_ways
    inputs = [ins, *[ways * hidden] * (layers - 1)]
    forward = sum(2 * steps * batch * ways * 4 * hidden * (size + hidden) for size in inputs)
    assert count_flops(lambda: lstm(sequence)).model == forward
    fused = count_flops(lambda: lstm(sequence)[0].sum().backward()).model
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert count_flops(lambda: lstm(sequence)[0].sum().backward()).model == fused


def test_cuda_attention_kernels_on_meta_tensors():
    q = torch.empty(2, 4, 32, 16, device="meta", dtype=torch.bfloat16, requires_grad=True)
    kernels = [
        lambda: aten._scaled_dot_product_flash_attention(q, q, q),
        lambda: aten._scaled_dot_product_efficient_attention(q, q, q, None, True),
        lambda: aten._scaled_dot_product_cudnn_attention(q, q, q, None, True),
        lambda: aten._flash_attention_forward(
            *[q.transpose(1, 2)] * 3, None, None, 32, 32, 0.0, False, False
        ),
    ]
    for kernel in kernels:
        count = count_flops(lambda kernel=kernel: kernel()[0].sum().backward())
        assert count.model == 3 * 4 * 2 * 4 * 32 * 32 * 16


def test_scaled_and_integer_products():
    a, b = torch.ones(32, 16, dtype=torch.int8), torch.ones(16, 8, dtype=torch.int8)
    assert count_flops(lambda: torch._int_mm(a, b)).model == 8_192
    a, b = (torch.empty(n, 16, device="meta", dtype=torch.float8_e4m3fn) for n in (32, 48))
    one = torch.ones((), device="meta")
    scaled = count_flops(lambda: torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.bfloat16))
    assert scaled.model == 2 * 32 * 16 * 48


@torch.no_grad()
def test_the_transformer_fast_paths_called_directly():
    layer, tokens = encoder().eval(), x(1, 8, 32)
    attention = [*layer.self_attn.parameters()]
    assert (
        count_flops(
            lambda: torch._native_multi_head_attention(*[tokens] * 3, 32, 4, *attention)
        ).model
        == 73_728
    )
    rest = [
        p for m in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for p in m.parameters()
    ]
    arguments = (tokens, 32, 4, *attention, False, False, 1e-5, *rest)
    assert count_flops(lambda: torch._transformer_encoder_layer_fwd(*arguments)).model == ENCODER


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    q = x(1, 2, 16, 8)
    assert count_flops(lambda: flex_attention(q, q, q)).model == 4 * 2 * 16 * 16 * 8


def test_a_gradient_penalty_is_model_work_not_recomputation():
    linear, inputs = nn.Linear(16, 16), x(4, 16, grad=True)

    def penalty():
        (slope,) = torch.autograd.grad(linear(inputs).tanh().sum(), inputs, create_graph=True)
        slope.square().sum().backward()

    count = count_flops(penalty)
    assert count.model == count.executed == 6 * 2_048


def test_elementwise_work_is_apart():
    t = x(4, 8)
    count = count_flops(lambda: (t + t).softmax(-1).clone())
    assert (count.model, count.elementwise) == (0, 32 + 5 * 32)


def test_a_failing_count_leaves_torch_as_it_was():
    linear, inputs, original = nn.Linear(16, 16), x(4, 16), F.linear
    first = count_flops(lambda: linear(inputs))
    with pytest.raises(RuntimeError):
        count_flops(lambda: linear(linear(inputs)[:, :3]))
    assert count_flops(lambda: linear(inputs)) == first
    assert F.linear is original
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


def test_a_compiled_module_is_counted_and_stays_compiled():
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    compiled, inputs = torch.compile(nn.Linear(16, 16), backend=backend), x(4, 16)
    assert count_flops(lambda: compiled(inputs)).model == 2_048
    compiled(inputs)
    assert count_flops(lambda: compiled(inputs)).model == 2_048
    compiled(inputs)
    assert len(runs) == 2


def test_heavy_operators_are_listed_until_they_have_a_formula():
    @torch.library.custom_op("tests::gram", mutates_args=())
    def gram(t: torch.Tensor) -> torch.Tensor:
        return t @ t.t()

    t = x(4, 8)
    count = count_flops(lambda: (gram(t), torch.fft.rfft(t), t.cummax(0), t.lgamma()))
    assert (count.model, count.uncounted) == (0, ["tests::gram", "aten::_fft_r2c"])
    register_flops(torch.ops.tests.gram, lambda t: 2 * t.numel() * len(t))
    count = count_flops(lambda: gram(t))
    assert (count.model, count.uncounted) == (256, [])


def test_a_formula_that_was_registered_with_torch_is_used():
    @torch.library.custom_op("tests::outer", mutates_args=())
    def outer(t: torch.Tensor) -> torch.Tensor:
        return t.t() @ t

    @register_flop_formula(torch.ops.tests.outer)
    def _(shape, out_shape):
        return 2 * shape[0] * out_shape.numel()

    count = count_flops(lambda: outer(x(4, 8)))
    assert (count.model, count.uncounted) == (512, [])


def test_a_backward_pass_of_torch_func_is_no_recomputation():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(inputs, weight):
            return inputs @ weight

        @staticmethod
        def setup_context(ctx, arguments, output):
            ctx.save_for_backward(arguments[0])

        @staticmethod
        def backward(ctx, gradient):
            return None, ctx.saved_tensors[0].t() @ gradient

    inputs, weight = torch.ones(4, 16), torch.ones(16, 16)
    for product in (F.linear, Product.apply):
        gradient = torch.func.grad(lambda w, product=product: product(inputs, w).sum())
        count = count_flops(lambda gradient=gradient: gradient(weight))
        assert (count.model, count.executed) == (2 * 2_048, 2 * 2_048)
