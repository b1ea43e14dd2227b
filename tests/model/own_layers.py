"""Layers as a user would write them, against the contract alone."""

import torch
import torch.nn.functional as F
from torch import nn

from model import Output


class Conv(nn.Module):
    """Causal, and within documents. It keeps no state."""

    def __init__(self, width, taps=3):
        super().__init__()
        self.taps = taps
        self.conv = nn.Conv1d(taps * width, width, 1)

    def forward(self, x, context):
        return self.mix(F.pad(x, (0, 0, self.taps - 1, 0)), context)

    def mix(self, history, context):
        windows = history.unfold(1, self.taps, 1)
        back = torch.arange(self.taps - 1, -1, -1, device=history.device)
        windows = windows * (context.positions[:, :, None, None] >= back)
        return self.conv(windows.flatten(2).mT).mT


class StatefulConv(Conv):
    def forward(self, x, context, state=None):
        history = torch.cat([state["recent"], x], 1) if state else F.pad(x, (0, 0, self.taps - 1, 0))
        if state is not None:
            state["recent"] = history[:, x.shape[1] :]
        return self.mix(history, context)


class GrowingConv(Conv):
    def forward(self, x, context, state=None):
        history = torch.cat([state["all"], x], 1) if state else F.pad(x, (0, 0, self.taps - 1, 0))
        if state is not None:
            state["all"] = history
        return self.mix(history[:, -(x.shape[1] + self.taps - 1) :], context)


class Sparse(nn.Module):
    """An MLP with a loss, a metric, a weight that nothing uses, and a part in fp32."""

    def __init__(self, width, out_std, penalty=0.1):
        super().__init__()
        self.penalty = penalty
        self.up = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU())
        self.down = nn.Linear(2 * width, width)
        self.only_in_the_loss = nn.Linear(width, 1)
        self.idle = nn.Linear(width, width)
        nn.init.normal_(self.down.weight, std=out_std)

    def forward(self, x, context):
        hidden = self.up(x)
        loss = self.penalty * context.mean(hidden + self.only_in_the_loss(x.float()).square())
        return Output(self.down(hidden), {"sparsity": loss}, {"active": context.mean(hidden > 0)})


class Keeping(Sparse):
    def forward(self, x, context):
        output = super().forward(x, context)
        self.last_loss = output.losses["sparsity"]
        return output


class Recurrent(nn.Module):
    """It runs across documents."""

    def __init__(self, width):
        super().__init__()
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, x, context):
        return self.gru(x)[0]


class Peek(nn.Module):
    def __init__(self, width, layer, only_in=None, in_eval=True):
        super().__init__()
        self.peeks = only_in in (None, layer)
        self.in_eval = in_eval
        self.out = nn.Linear(width, width)

    def forward(self, x, context):
        return self.out(x.roll(-1, 1) if self.peeks and (self.training or self.in_eval) else x)


class LatePeek(Peek):
    def __init__(self, width, start):
        super().__init__(width, 0)
        self.start = start

    def forward(self, x, context):
        return self.out(torch.where(context.positions[..., None] >= self.start, x.roll(-1, 1), x))


class Tracking(nn.Module):
    """It subtracts a running mean, which it updates afterwards."""

    def __init__(self, width):
        super().__init__()
        self.out = nn.Linear(width, width)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, context):
        y = self.out(x - self.mean)
        if self.training:
            self.mean += 2 * x.detach()[0, 1]
            self.calls += 1
        return y


class Mistaken(Peek):
    def __init__(self, width, mistake):
        super().__init__(width, 0)
        self.mistake = mistake

    def forward(self, x, context):
        return {"shape": x[..., :3], "pair": (x, x), "loss": Output(x, {"size": x.mean(-1)})}[self.mistake]


class OnlyInHalf(Peek):
    """Stands in for a kernel that no copy on the CPU can run."""

    def forward(self, x, context):
        if x.dtype != torch.bfloat16:
            raise ValueError("Pointer argument cannot be accessed")
        return super().forward(x, context)


class NeedsGPU(Conv):
    needs_gpu = True


class Counting(Conv):
    calls = 0

    def forward(self, x, context):
        self.calls += self.training
        return super().forward(x, context) * min(self.calls, 1)


class Choosy(nn.Module):
    """Its shapes depend on the data."""

    def __init__(self, width):
        super().__init__()
        self.out = nn.Linear(width, width)

    def forward(self, x, context):
        chosen = x[..., 0] > 0
        y = torch.zeros_like(x)
        y[chosen] = self.out(x[chosen])
        return y


class WithBackend(Conv):
    def __init__(self, width, factor):
        super().__init__(width)
        self.factor, self.fast = factor, False

    def prepare(self, device, dtype):
        self.fast = True
        return "quick"

    def forward(self, x, context):
        return super().forward(x, context) * (self.factor if self.fast else 1)


class Pairs(nn.Module):
    """Attention of its own: its cost grows with the square of the length."""

    def __init__(self, width):
        super().__init__()
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x, context):
        return self.out(F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], is_causal=True)[:, 0])


def named(name, **arguments):
    return {"_target_": f"{__name__}.{name}", **arguments}
