"""Forward + backward of single ops at the sizes of `experiment=small`, beside what else could compute them.

    python -m benchmarks.ops CORPUS [--only attention_128 attention_64 loss mlp norm muon]

Prints one line of JSON: {op: {implementation: {"ms": ..., "extra_mib": ...}}}.
"""

import importlib.util
import json
from functools import partial

import torch
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.baseline import capped_alibi, document_mask, plain_mlp, whole_logits_loss
from benchmarks.common import batches_on_gpu, corpus_parser, kernel_ms, packed_text, parse_for_a_gpu, wall_ms
from losses import linear_cross_entropy
from model import DecoderConfig
from model.attention.backends.flex import Flex
from model.attention.backends.flex import flex_attention as tuned_flex_attention
from model.attention.backends.triton_backend import Triton
from model.attention.mask import Mask
from model.mlp.backends.fp8 import fp8_mlp
from model.mlp.backends.fused import fused_mlp
from model.mlp.backends.glu import triton_mlp
from model.norm import rms_norm
from model.optim.muon import Muon

ROWS, LENGTH, WIDTH, HIDDEN, VOCAB = 16, 2048, 768, 2048, 50304
LAYOUTS = 4  # batches that attention is timed on, since its work depends on the documents
HALF = {"device": "cuda", "dtype": torch.bfloat16}


def both_ways(function, inputs, upstream=None):
    inputs = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*inputs), inputs, upstream)


def our_paths():
    """Those of the loss and the MLP that this card can run."""
    capability = torch.cuda.get_device_capability()
    return ["triton"] + ["triton fused"] * (capability[0] == 9) + ["triton fp8"] * (capability >= (8, 9))


def attention(layouts, head_dim):
    """Flex is handed q, k and v apart, and is spared joining their gradients. Building the masks is not timed."""
    heads, device = WIDTH // head_dim, torch.device("cuda")
    flex, fused = (kind(DecoderConfig(VOCAB, heads=heads), device, torch.bfloat16) for kind in (Flex, Triton))
    qkv, upstream = (torch.randn(ROWS, LENGTH, count, head_dim, **HALF) for count in (3 * heads, heads))
    apart, compiled, score_mod = flex.split(qkv), torch.compile(flex_attention, dynamic=False), capped_alibi(heads)

    def default(mask):
        both_ways(lambda *x: compiled(*x, score_mod, mask), apart, upstream.transpose(1, 2))

    def tuned(mask):
        options = {"kernel_options": flex.kernel_options}
        both_ways(
            lambda *x: tuned_flex_attention(*x, flex.scoring(), mask, **options)[0], apart, upstream.transpose(1, 2)
        )

    def triton(plan):
        both_ways(lambda x: fused.attend(x, plan, None, 0.0), [qkv], upstream)

    def timed(work, plans):
        return {"ms": kernel_ms(lambda: [work(plan) for plan in plans]) / len(plans)}

    return {
        "Flex, PyTorch's tiles": timed(default, [document_mask(ids) for ids in layouts]),
        "flex": timed(tuned, [flex.plan(Mask(ids), ids) for ids in layouts]),
        "triton": timed(triton, [fused.plan(Mask(ids), ids) for ids in layouts]),
    }


def loss(targets):
    """The weight is fp32, as in training, so each contender pays for its cast. Memory includes the gradients."""
    inputs = [torch.randn(len(targets), WIDTH, **HALF), torch.randn(VOCAB, WIDTH, device="cuda") * 0.02]
    contenders = {"compiled, whole logits": lambda *x: whole_logits_loss(*x, targets)[1]}
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss(lse_square_scale=1e-4)
        contenders["Liger"] = lambda states, weight: liger(weight.bfloat16(), states, targets)
    for path in our_paths():
        contenders[path] = lambda *x, path=path: linear_cross_entropy(*x, targets, path=path)[0]

    results = {}
    for name, function in contenders.items():
        both_ways(function, inputs)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        ms = wall_ms(lambda function=function: both_ways(function, inputs))
        results[name] = {"ms": ms, "extra_mib": (torch.cuda.max_memory_allocated() - held) / 2**20}
    return results


def mlp():
    """With its six products, the weights' casts and the residual add. All are compiled."""
    residual, x, upstream = (torch.randn(ROWS * LENGTH, WIDTH, **HALF) for _ in range(3))
    weights = [torch.randn(shape, device="cuda") * 0.02 for shape in ((2 * HIDDEN, WIDTH), (WIDTH, HIDDEN))]
    ours = {"triton": triton_mlp, "triton fused": fused_mlp, "triton fp8": fp8_mlp}
    contenders = {"plain": plain_mlp} | {path: partial(ours[path], gate_cap=4.0, up_cap=25.0) for path in our_paths()}
    results = {}
    for name, function in contenders.items():
        compiled = torch.compile(function, fullgraph=True, dynamic=False)
        results[name] = {"ms": kernel_ms(partial(both_ways, compiled, [residual, x, *weights], upstream))}
    return results


def muon():
    """One step over the blocks' matrices."""
    shapes = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)] * 12
    weights = [torch.nn.Parameter(torch.randn(shape, device="cuda")) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizers = {"torch.optim.Muon": torch.optim.Muon(weights, 1e-3), "batched": Muon(weights, 1e-3)}
    return {name: {"ms": kernel_ms(optimizer.step)} for name, optimizer in optimizers.items()}


def norm():
    """Uncompiled, and so with its launches."""
    from model.backends.norm_fla import fla_rms_norm

    inputs = [torch.randn(ROWS * LENGTH, WIDTH, **HALF), torch.zeros(WIDTH, device="cuda")]
    return {
        name: {"ms": wall_ms(partial(both_ways, partial(function, eps=1e-6), inputs, inputs[0]))}
        for name, function in {"torch, uncompiled": rms_norm, "fla": fla_rms_norm}.items()
    }


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=["attention_128", "attention_64", "loss", "mlp", "norm", "muon"])
    options = parse_for_a_gpu(parser)
    torch.manual_seed(0)
    batches = batches_on_gpu(packed_text(options.corpus, ROWS, LENGTH), LAYOUTS)
    layouts = [ids for _, _, ids in batches]
    ops = {
        "attention_128": lambda: attention(layouts, 128),
        "attention_64": lambda: attention(layouts, 64),
        "loss": lambda: loss(batches[0][1].flatten()),
        "mlp": mlp,
        "norm": norm,
        "muon": muon,
    }
    print(json.dumps({name: ops[name]() for name in options.only}))


if __name__ == "__main__":  # Liger starts worker processes that import this file
    main()
