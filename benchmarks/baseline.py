"""The model of `experiment=small` in plain PyTorch, as fast as that gets without kernels of one's own.

Compiled layers, FlexAttention with the approximate tanh and PyTorch's tiles, a compiled loss over whole logits, fused
AdamW, batches already on the GPU, and no trainer. Prints one line of JSON.

    python -m benchmarks.baseline CORPUS [--rows 8 --steps 1104 --validate-every 100]
"""

import json
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.common import batches_on_gpu, corpus_parser, packed_text, parse_for_a_gpu
from model.attention.backends.tanh import approx_tanh

WIDTH, HEADS, HIDDEN, DEPTH, VOCAB = 768, 6, 2048, 12, 50304
WARMUP_STEPS = 10


def capped_alibi(heads):
    def score_mod(score, row, head, query, key):
        return approx_tanh((score - (query - key) * torch.exp2((head + 1) * (-8 / heads))) / 50) * 50

    return score_mod


@torch.compile(dynamic=False)
def document_mask(ids):
    def sees(row, head, query, key):
        return (ids[row, query] == ids[row, key]) & (query >= key)

    return create_block_mask(sees, len(ids), None, ids.shape[1], ids.shape[1], device=ids.device)


def matrix(fan_out, fan_in, std=0.02):
    return nn.Parameter(std * torch.randn(fan_out, fan_in, device="cuda"))


def norm(x, weight):
    return F.rms_norm(x.float(), (WIDTH,), weight + 1, 1e-6).bfloat16()


def plain_mlp(residual, x, gate_up, down):
    gate, up = (x @ gate_up.bfloat16().T).split(HIDDEN, -1)
    # With the caps folded into one factor, Inductor computes the gradient's two halves apart, each from scratch.
    gate = torch.tanh(gate / 4) * 4 * torch.sigmoid(gate)
    return residual + (gate * 25 * torch.tanh(up / 25)) @ down.bfloat16().T


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ParameterList(torch.zeros(WIDTH, device="cuda") for _ in range(2))
        self.qkv, self.gate_up = matrix(3 * WIDTH, WIDTH), matrix(2 * HIDDEN, WIDTH)
        self.out, self.down = (matrix(WIDTH, fan_in, 0.02 / math.sqrt(2 * DEPTH)) for fan_in in (WIDTH, HIDDEN))

    def forward(self, x, mask):
        rows, length, _ = x.shape
        qkv = (norm(x, self.norms[0]) @ self.qkv.bfloat16().T).view(rows, length, 3, HEADS, -1)
        attended = flex_attention(*(part.transpose(1, 2) for part in qkv.unbind(2)), capped_alibi(HEADS), mask)
        x = x + attended.transpose(1, 2).reshape(x.shape) @ self.out.bfloat16().T
        return plain_mlp(x, norm(x, self.norms[1]), self.gate_up, self.down)


@torch.compile(dynamic=False)
def whole_logits_loss(states, weight, targets):
    """Mean cross-entropy, and that plus the z-loss."""
    logits = states @ weight.bfloat16().T
    with torch.autocast("cuda", torch.bfloat16):  # an explicit cast to fp32 makes the compiler keep twice the memory
        cross_entropy, lse = F.cross_entropy(logits, targets), torch.logsumexp(logits, -1)
    return cross_entropy, cross_entropy + 1e-4 * lse.square().mean()


class Baseline(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.final = matrix(VOCAB, WIDTH), nn.Parameter(torch.zeros(WIDTH, device="cuda"))
        self.layers = nn.ModuleList(torch.compile(Layer(), fullgraph=True, dynamic=False) for _ in range(DEPTH))
        self.norm = torch.compile(norm, dynamic=False)

    def forward(self, inputs, targets, ids):
        x, mask = F.embedding(inputs, self.table).bfloat16(), document_mask(ids.int())
        for layer in self.layers:
            x = layer(x, mask)
        return whole_logits_loss(self.norm(x, self.final).view(-1, WIDTH), self.table, targets.view(-1))


def bits_per_byte(model, text):
    """With gradients on, so that it runs the graphs that training compiled."""
    nats = 0.0
    for batch in text.val_dataloader():
        inputs, targets, ids = (batch[key].cuda() for key in ("inputs", "targets", "document_ids"))
        nats += model(inputs, targets, ids)[0].item() * (targets >= 0).sum().item()
    return nats / math.log(2) / sum(text.valid_bytes.values())


def main():
    parser = corpus_parser(__doc__)
    for name, default in {"rows": 16, "length": 2048, "steps": 60, "validate-every": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parse_for_a_gpu(parser)
    torch.manual_seed(0)
    text, model, steps = packed_text(options.corpus, options.rows, options.length), Baseline(), options.steps
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    spans, curve = [], {}
    for done, batch in enumerate(batches_on_gpu(text, steps)):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        model(*batch)[1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * min(10 * (done + 1) / steps, 1.0, 2.5 * (steps - done) / steps)
        optimizer.step()
        optimizer.zero_grad()
        end.record()
        spans.append((start, end))
        if options.validate_every and ((done + 1) % options.validate_every == 0 or done + 1 == steps):
            curve[done + 1] = bits_per_byte(model, text)
    torch.cuda.synchronize()

    timed = [start.elapsed_time(end) / 1000 for start, end in spans[WARMUP_STEPS:] or spans]
    seconds = sum(timed) / len(timed)
    result = {
        "perf/mean_tokens_per_s": options.rows * options.length / seconds,
        "perf/peak_memory_mib": torch.cuda.max_memory_allocated() / 2**20,
        "perf/warmup_seconds": sum(start.elapsed_time(end) for start, end in spans) / 1000 - steps * seconds,
        "curve": [(step * seconds, value) for step, value in curve.items()],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
