"""Compile every Triton kernel for a GPU that is not there: python -m tests.build_for_gpu 90

Prints, as JSON, each kernel's shared memory and whether it holds the approximate tanh or a known miscompilation.
"""

import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget


def pretend(capability):
    """Make kernel launches compile and not run. Returns the list that collects the kernels."""
    built, run = [], triton.JITFunction.run
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = lambda self, *args, warmup, **options: built.append(
        run(self, *args, warmup=True, **options)
    )
    return built


def overwrites_held_tile(kernel):
    """Whether the registers that feed attention's first product also feed a later one, whose operand is transposed."""
    products = re.findall(r"HGMMA\S+ R\d+, (R\d+), gdesc\[\w+\](\.tnspB)?", kernel.asm["sass"])
    held = set()
    for register, transposed in products:
        if not transposed:
            held.add(register)
        elif register in held:
            return True
    return False


def describe(kernel):
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "approx": "tanh.approx" in kernel.asm["ptx"],
        "miscompiled": kernel.name == "grad_q_kernel" and overwrites_held_tile(kernel),
    }


def main(capability):
    from losses.backends.fused import fused_head_pass
    from losses.backends.kernel import fp8_softmax, triton_softmax_gradient
    from model.attention.backends import fp8, tiles
    from model.attention.backends import triton_backend as fused
    from model.backends import fp8_kernel
    from model.config import DecoderConfig
    from model.generation.backends import OneQuery
    from model.mlp.backends import fp8 as mlp_fp8
    from model.mlp.backends import fused as mlp_fused
    from model.mlp.backends import fused_fp8 as mlp_fused_fp8
    from model.mlp.backends import glu as mlp_triton
    from model.optim import muon_kernel, rows_kernel

    built, half = pretend(capability), {"dtype": torch.bfloat16}
    with (
        mock.patch.object(fused, "is_nvidia", return_value=True),
        mock.patch.object(tiles, "is_hopper", return_value=capability == 90),
    ):
        qkv, bounds = torch.empty(1, 256, 6, 128, **half, requires_grad=True), torch.empty(1, 256, dtype=torch.int32)
        fused.fused_attention(qkv, bounds, bounds, 2, 50.0, True, False, True)[0].sum().backward()
        if capability >= 89:
            saved = fused.fused_attention(qkv.detach(), bounds, bounds, 2, 50.0, True, False, True)
            fp8._gradients(saved[0], qkv.detach(), bounds, bounds, *saved, 2, 50.0, True, False, True)
            parts, gate, shape = qkv.detach().chunk(3, 2), torch.empty(1, 256, 2, 1), (2, 50.0, True, False, True)
            fp8._attend(*parts, bounds, gate, *shape)
            fp8._attend_backward(saved[0], *parts, bounds, bounds, *saved, gate, bounds.bool(), *shape)
    hidden, logits, per_row = torch.empty(64, 4096, **half), torch.empty(64, 50304, **half), torch.empty(64)
    mlp_triton.situ_glu_backward(hidden, mlp_triton.situ_glu_forward(hidden, 4.0, 25.0), 4.0, 25.0)
    for weights in (per_row, None):
        triton_softmax_gradient(logits, per_row.long(), weights, 1e-4, per_row, per_row)
    q, kv = torch.empty(1, 6, 1, 128, **half), torch.empty(1, 2, 256, 128, **half)
    one_query = OneQuery(DecoderConfig(1), q.device, q.dtype)
    one_query.attend_split(q, kv, kv, torch.ones(1, 1, 1, 256, dtype=torch.bool), None, 0.0, torch.tensor([9]))
    rows, by_token = per_row.int(), torch.empty(64, 640, **half)
    sums, norms = rows_kernel.triton_sum_by_row(rows, per_row.long(), by_token, 0.5)
    rows_kernel.triton_add_to_rows(torch.empty(9, 640), rows, sums, norms)
    if capability >= 89:
        with mock.patch.object(mlp_triton, "is_nvidia", return_value=True):
            mlp_fp8._activation(hidden, 4.0, 25.0)
            mlp_fp8._gradients(hidden, hidden[:, :2048], 4.0, 25.0)
        fp8_kernel.transpose(fp8_kernel.quantize_both_ways(hidden)[0])
        fp8_softmax(logits, per_row.long(), per_row, per_row, torch.empty(50304, 64, dtype=torch.float8_e5m2))
    if capability == 90:
        x, weight = torch.empty(64, 768, **half), torch.empty(4096, 768, **half)
        fused_head_pass(x, weight[:4000], per_row.long(), per_row, 1e-4, 64)
        muon_kernel.triton_symmetric_product(*[weight[None, :768].half()] * 2, (1.0, 2.0, 3.0))
        taken, matrices = torch.tensor(True), [weight.float()]
        directions = muon_kernel.triton_advance(matrices, matrices, per_row[0], taken, 0.9, torch.bfloat16)
        muon_kernel.triton_apply(matrices, directions.half(), 2.0, per_row[0], 0.1, True)
        with mock.patch.object(mlp_fused, "is_nvidia", return_value=True):
            kept = mlp_fused.project_and_gate(x, weight, 4.0, 25.0)
            mlp_fused.gate_up_gradient(x, weight.view(768, -1)[:, :2048], *kept, 4.0, 25.0)
        x, weight, unit = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn), torch.ones(())
        with mock.patch.object(mlp_fused, "is_nvidia", return_value=True):
            slopes = mlp_fused_fp8.project_and_gate(x, weight, unit, 4.0, 25.0)[2]
            mlp_fused_fp8.gate_up_gradient(x, weight[:2048], unit, slopes)
    return built


if __name__ == "__main__":
    print(json.dumps([describe(kernel) for kernel in main(int(sys.argv[1]))]))
