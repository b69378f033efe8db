"""Names the usual shapes of a wrong answer. It runs only after a comparison has failed, and decides nothing."""

import torch
from torch import Tensor

from epgate.gates.core.chunks import Ints
from epgate.oracles import bounds


def first_row(wrong: Tensor) -> int:
    return int(wrong.reshape(len(wrong), -1).any(dim=1).to(torch.uint8).argmax())


def explain_values(got: Tensor, want: Tensor, wrong: Tensor, numbers: Ints | None = None) -> str:
    """For rows [n,m] with these `numbers`, or for a stack of weight gradients [n,a,b]."""
    first = first_row(wrong)
    if got.dim() == 3:
        mine, due = got[first].double(), want[first].double()
        if (mine - due.T.reshape(due.shape)).norm() < (mine - due).norm() / 8:
            return "Transposed: this expert's gradient was written through a view with its last two axes exchanged"
        return explain_values(mine, due, wrong[first])
    got, want = got.detach().double(), want.double()
    bad, good = got[wrong], want[wrong]
    if lost := int((bad.isnan() & good.isfinite()).sum()):
        causes = "unwritten memory, padding, an inactive slot or another token was read, or something overflowed"
        return f"NaN where a number is due, in {lost} of them: {causes}"
    if not good.any():
        return "Not zero, where an exact zero is due" if bad.any() else "Only the sign of zero differs"
    if not bad.any():
        return "Zero where a number is due: lost, or never written"
    ratios = (bad / good)[(good != 0) & good.isfinite()]
    if len(ratios) > 1:
        factor = ratios.median()
        if abs(factor - 1) > 4 * bounds.BF16 and ((ratios / factor - 1).abs() < 4 * bounds.BF16).double().mean() > 0.9:
            return f"Off by a constant factor of {factor:.3g}"
    twins = ((want - got[first]).abs() <= 2 * bounds.BF16 * want.abs()).all(dim=1).nonzero().flatten().tolist()
    if twins and first not in twins:
        return f"Swapped: this row holds the result of row {twins[0] if numbers is None else numbers[twins[0]]}"
    return ""
