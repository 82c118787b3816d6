"""Compiles each Triton launch that a few real calls make, for GPUs that need not be there."""

import types

import torch
import triton
from triton.backends.compiler import GPUTarget

import halfbyte
from halfbyte import _backend
from halfbyte.kv._options import layer_options
from halfbyte.kv._tensor_pages import TensorPages

run = triton.JITFunction.run


def compile_instead(kernel, *arguments, **options):
    for capability in [80, 90, 100]:
        driver = types.SimpleNamespace(
            get_current_device=lambda own=capability: own,
            get_current_stream=lambda _: 0,
            get_current_target=lambda own=capability: GPUTarget("cuda", own, 32),
        )
        triton.runtime.driver.set_active(driver)
        if run(kernel, *arguments, **options | {"warmup": True}).asm["cubin"]:
            print(kernel.__name__, f"sm_{capability}")


triton.JITFunction.run = compile_instead
_backend.of, _backend.is_sound = lambda _: "triton", lambda *_: True

tensors = [torch.zeros(64, 256, dtype=torch.bfloat16), torch.zeros(64, dtype=torch.float16)]
for tensor in tensors:
    tensor.grad = torch.zeros_like(tensor)
halfbyte.optim.Avalanche4Bit(tensors).step()

for format in ["nvfp4", "mxfp4", "nf4", "int4"]:
    layer = halfbyte.nn.Linear(halfbyte.quantize(torch.ones(16, 128), format))
    layer(torch.ones(1, 128, dtype=torch.bfloat16))

pages = TensorPages((1, 2, 64), *layer_options([None], 4, None, None), torch.device("cpu"))
pages.append(*torch.randn(2, 1, 2, 100, 64))
seen = torch.ones(1, 1, 100, dtype=torch.bool)
pages.view().attend(torch.ones(1, 4, 1, 64, dtype=torch.bfloat16), seen, 0.125, 30.0, None)
