"""Compile Flex's two kernels for a GPU of 99 KiB of shared memory that is not there: python -m tests.build_flex 89

Prints, as JSON, each kernel's shared memory and the stack of a thread, which holds its spilled registers. Inductor is
made to fill in its Triton templates for CPU tensors.
"""

import copy
import importlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from functorch.compile import nop
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch.nn.attention import flex_attention as flex
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from model import Decoder, DecoderConfig
from model.attention.backends import tiles
from model.attention.backends.flex import Flex


def describe(request, target):
    kernel = getattr(PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path), request.kernel_name)
    signature = kernel.triton_meta["signature"]
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(signature.values()) if kind.startswith("*")}
    source = ASTSource(kernel.fn, signature, kernel.triton_meta["constants"], aligned)
    built = triton.compile(source, target, {"num_warps": request.num_warps, "num_stages": request.num_stages})
    with tempfile.NamedTemporaryFile() as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {"shared": built.metadata.shared, "stack": int(re.search(r"STACK:(\d+)", usage)[1])}


def build(capability, options):
    kernels, target = {}, GPUTarget("cuda", capability, 32)

    def take(name, choices, *_, **__):
        kernels[name] = describe(choices[0].bmreq, target)
        raise RuntimeError("taken")

    def lower_then_run_plainly(graph, inputs):
        try:
            compile_fx_inner(copy.deepcopy(graph), inputs)
        except Exception as error:
            if "taken" not in str(error):
                raise
        return nop(graph, inputs)

    template = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    exec(inspect.getsource(template.flex_attention).replace('== "cpu"', '== "nowhere"'), vars(template))
    template.autotune_select_algorithm, flex._validate_device, config.cpu_backend = take, lambda *_: None, "triton"
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target))

    decoder, ids = Decoder(DecoderConfig(128, layers=1, width=256, heads=2)), torch.ones(2, 512, dtype=torch.int32)
    backend = Flex(decoder.config, torch.device("cpu"), torch.bfloat16)
    backend.kernel_options = options | {"BACKEND": "TRITON"}
    attend = torch.compile(
        backend.attend, backend=aot_autograd(fw_compiler=lower_then_run_plainly, decompositions=select_decomp_table())
    )
    qkv = torch.zeros(2, 512, 6, 128, dtype=torch.bfloat16, requires_grad=True)
    attend(qkv, backend.plan(decoder.mask(ids), ids), None, 0.0).sum().backward()
    return kernels


if __name__ == "__main__":
    with mock.patch.multiple(tiles, is_hopper=lambda _: False, shared_memory_kib=lambda _: 99):
        options = tiles.flex_tiles(torch.device("cuda"), torch.bfloat16, 128)
    print(json.dumps(build(int(sys.argv[1]), options)))
