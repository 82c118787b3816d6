"""Layers on a GPU, against products with their decoded weights."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import FOUR_BIT_FORMATS, on_a_gpu
from training import assert_identical, normal, relative_error

import halfbyte
from halfbyte import nn
from halfbyte._encoding import Encoding
from halfbyte.nn._weight import PackedWeight

pytestmark = on_a_gpu


def layer_and_weights(format, rows, columns, **options):
    weights = halfbyte.quantize(normal((rows, columns), 0) * 0.05, format, **options)
    layer = nn.Linear(weights, normal((rows,), 1), compute="float").cuda()
    return layer, weights.dequantize().cuda().double()


@pytest.mark.parametrize(
    ("format", "options", "dtype", "width"),
    [
        *((format, {}, torch.bfloat16, 4096) for format in FOUR_BIT_FORMATS),
        *((format, {}, torch.half, 2816) for format in FOUR_BIT_FORMATS),
        ("nvfp4", {}, torch.float32, 288),
        ("q4_k", {}, torch.float32, 768),
        ("nf4", {"range": "minmax", "block_size": 16}, torch.bfloat16, 96),
        ("int4", {"range": "absmax", "block_size": 128}, torch.bfloat16, 14336),
        ("int4", {"scale_shift": True, "block_size": 7}, torch.half, 45),
        ("int3", {}, torch.bfloat16, 256),
        ("q8_0", {}, torch.bfloat16, 256),
    ],
)
def test_forward_and_backward(format, options, dtype, width):
    layer, weights = layer_and_weights(format, 1003, width, **options)
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    for tokens in [1, 8, 9, 16, 17, 33, 64, 65, 300]:
        x = normal((1, tokens, width), tokens).to(dtype).cuda()
        found = layer(x)
        assert relative_error(found, x.double() @ weights.T + layer.bias) < tolerance
        assert_identical(layer(x), found)
    with torch.enable_grad():
        [gradient] = torch.autograd.grad(layer(x.requires_grad_()), x, found)
    assert relative_error(gradient, found.double() @ weights) < tolerance


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
@pytest.mark.parametrize(("experts", "tokens"), [(4, 1), (128, 8), (128, 1500), (8, 2000)])
def test_experts(dtype, experts, tokens):
    stack = PackedWeight.encode(normal((experts, 72, 288), 0).to(dtype), Encoding(), "int8").cuda()
    chosen = (normal((tokens,), 1).abs() * experts / 3).long().clamp(max=experts - 1).sort().values
    ends = chosen.bincount(minlength=experts).cumsum(0, dtype=torch.int32).cuda()
    x, weights = normal((tokens, 288), 2).to(dtype).cuda(), stack.decode()[chosen].float()
    with torch.enable_grad():
        y = torch.nn.functional.grouped_mm(x.requires_grad_(), stack.transpose(-2, -1), offs=ends)
        [gradient] = torch.autograd.grad(y, x, y)
    assert relative_error(y, (weights @ x.float()[:, :, None])[:, :, 0]) < 0.01
    assert relative_error(gradient, (y.float()[:, None] @ weights)[:, 0]) < 0.01


def test_autocast_strides_and_in_place_operations():
    layer, weights = layer_and_weights("nf4", 128, 256)
    for tokens in [0, 2, 100]:
        x = normal((1 + 256 * tokens,), 2).cuda()[1:].view(256, tokens).T.requires_grad_()
        with torch.enable_grad(), torch.autocast("cuda", torch.bfloat16):
            y = layer(x).relu_()
            y.sum().backward()
        assert (y.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)
        expected = (x.double() @ weights.T + layer.bias).relu(), (y > 0).double() @ weights
        torch.testing.assert_close((y.double(), x.grad.double()), expected, rtol=0.02, atol=0.03)


def test_streams_threads_and_graphs():
    layer, _ = layer_and_weights("nvfp4", 512, 512)
    x = normal((1, 512), 2).bfloat16().cuda()

    def chain(x):
        for _ in range(20):
            x = layer(layer(x)).tanh()
        return x

    def on_its_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return chain(x).cpu()

    expected = chain(x).cpu()
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(on_its_stream, range(4))), [expected] * 4)
    given = torch.zeros_like(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = chain(given)
    given.copy_(x)
    graph.replay()
    assert_identical(output.cpu(), expected)


def test_compiled_with_graphs():
    layer, _ = layer_and_weights("nvfp4", 128, 256)
    x = normal((2, 256), 2).bfloat16().cuda()
    expected, compiled = layer(x), torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        assert_identical(compiled(x), expected)


@pytest.mark.parametrize("format", FOUR_BIT_FORMATS)
def test_codes_come_back_unchanged(format):
    layer = nn.Linear.from_float(torch.nn.Linear(256, 70), format)
    moved = pickle.loads(pickle.dumps(copy.deepcopy(copy.deepcopy(layer).cuda())))
    for found in [moved.state_dict(), moved.cpu().state_dict()]:
        for key, expected in layer.state_dict().items():
            assert found[key].cpu().view(torch.uint8).equal(expected.view(torch.uint8))


def test_input_on_the_cpu_is_refused():
    layer, _ = layer_and_weights("nvfp4", 64, 64)
    layer(torch.ones(1, 64).cuda())
    with pytest.raises(ValueError, match="the input is on cpu, but the layer is on cuda:0"):
        layer(torch.ones(1, 64))


def test_w4a4_rounds_its_input_as_the_core_does():
    weights, x = halfbyte.quantize(normal((200, 256), 0)), normal((50, 256), 1) ** 3
    layer = nn.Linear(weights, input_scale=0.004)
    expected = layer(x)
    assert relative_error(layer.cuda()(x.cuda()).cpu(), expected) < 1e-5
    encoded = halfbyte.nvfp4.encode_input(x.cuda(), 0.004)
    assert relative_error(layer(encoded).cpu(), expected) < 0.01


def test_more_weights_than_32_bits_count():
    from gpu_counts import blank_layer

    from halfbyte.nn import _operators
    from halfbyte.nn._spec import parse
    from halfbyte.nn._tensor_matrix import TensorMatrix

    layer, weights = layer_and_weights("nvfp4", 64, 4096)
    source = layer.weight.matrices[0].untiled
    blank, text = blank_layer("nvfp4", (1 << 20) + 64, 4096)
    storage = torch.zeros_like(blank, device="cuda")
    matrix = TensorMatrix(parse(text), storage)
    matrix.factor[:] = source.factor
    for name, section in source.sections.items():
        matrix.sections[name][-len(section) :] = section
    for tokens in [1, 100]:
        x = normal((tokens, 4096), 1).bfloat16().cuda()
        found = _operators.linear(x, storage, text)
        assert relative_error(found[:, -64:], x.double() @ weights.T) < 0.01
        assert not found[:, :-64].any()
