"""How sharp the bound on a capture is: what share of it sound programs use, and the least fault that it finds.

python benchmarks/capture.py
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from epgate.oracles.activations.swiglu import swiglu
from epgate.oracles.experts import OUT, ExpertPass
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.oracles.interval import Interval
from epgate.oracles.real_experts import Expert, Routed
from epgate.oracles.scatter import Addends, Total


def through_fp8(rows: Tensor) -> Tensor:
    groups = rows.float().unflatten(1, (-1, 128))
    scales: Tensor = groups.abs().amax(dim=2, keepdim=True) / 448
    return torch.flatten((groups / scales).to(torch.float8_e4m3fn).float() * scales, 1)


def measure(hidden: int, inner: int, slots: int, tokens: int, fp8: bool) -> dict[str, Any]:
    """Every token goes to the same K experts. The program rounds every step to BF16, the sum over slots too."""
    x = (torch.randn(tokens, hidden) * torch.randn(tokens, hidden).mul(0.5).exp()).bfloat16()
    first = (torch.randn(slots, 2 * inner, hidden) * hidden**-0.5).bfloat16()
    down = (torch.randn(slots, hidden, inner) * inner**-0.5).bfloat16()
    weights, got, sums = torch.randn(tokens, slots).softmax(dim=1), 0 * x, Addends(tokens, hidden, x.device)
    operand = through_fp8 if fp8 else Tensor.float
    for slot in range(slots):
        share = weights[:, slot, None]
        gate, up = (operand(x) @ first[slot].float().T).bfloat16().chunk(2, dim=1)
        got += (operand(silu(gate) * up) @ down[slot].float().T).bfloat16() * share.bfloat16()
        expert = Expert((first[slot], down[slot]), (), swiglu(), False, QUANTISED_FORMATS["fp8-block"] if fp8 else None)
        sums.add(torch.arange(tokens), Routed(expert, x, Interval(share.double(), 0 * share.double()), x).by_row(OUT))
    due: Total = sums.total()
    typical = due.value.square().mean(dim=1, keepdim=True).sqrt()
    worst = ExpertPass.of(x, torch.arange(slots).repeat(tokens, 1), weights, first, down, x).slack(OUT)
    return {
        "bound / output": f"{(due.slack / typical).mean():.2f}",
        "worst case / output": "" if fp8 else f"{(worst / typical).mean():.0f}",
        "most of the bound used": f"{((got - due.value).abs() / due.slack).max():.0%}",
        "least wrong scale found": f"{(due.slack / due.value.abs()).min():.1%}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32)
    tokens = parser.parse_args().tokens
    torch.manual_seed(0)
    for sizes, fp8 in (((256, 128, 2), False), ((2048, 768, 8), False), ((2048, 768, 8), True)):
        print("H, I, K =", sizes, "fp8-block" if fp8 else "bf16", measure(*sizes, tokens, fp8))
