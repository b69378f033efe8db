"""A block's routing of real tokens, many of which lie so near a tie that either choice is sound."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from epgate.gates.block.gating import IN_BF16, Gating
from epgate.gates.core.chunks import Ints
from epgate.gates.inputs.rows import Rows, rows_at
from epgate.oracles.bounds import BF16, FP32
from epgate.oracles.interval import Interval
from epgate.oracles.real_experts import Expert
from epgate.oracles.router import Router
from epgate.oracles.scatter import REACH

_MOST_RIVALS = 24  # for a token, beyond K
_OUTPUTS_AT_ONCE = 2**25  # elements


class RealRouting:
    def __init__(self, gating: Gating, x: Rows, top_k: int, device: torch.device) -> None:
        self.gating, self._x, self._top_k, self._device = gating, x, top_k, device
        self.weight = gating.weight.to(device).double()

    def x(self, tokens: Ints) -> Tensor:
        """A token that is not finite is not judged, and any routing will do for it."""
        return rows_at(self._x, tokens, self._device).double().nan_to_num(0.0, 0.0, 0.0)

    def router(self, tokens: Ints) -> Router:
        """The logits are summed in FP32 or better, and may be rounded to BF16 before a bias and after it."""
        x, gating = self.x(tokens), self.gating
        logits = x @ self.weight.T
        doubt = BF16 * logits.abs() + REACH * 2 * FP32 * x.shape[1] * (x**2 @ self.weight.T**2).sqrt()
        if gating.logit_bias is not None:
            logits = logits + gating.logit_bias.to(self._device)
            doubt += BF16 * (logits.abs() + doubt)
        return Router(gating.recipe, logits, gating.bias, IN_BF16, doubt)

    def scales(self, ids: Tensor) -> Tensor | float:
        scale = self.gating.expert_scale
        return 1.0 if scale is None else scale.to(self._device).double()[ids]

    def shares(self, tokens: Ints, ids: Tensor) -> Interval:
        due, scales = self.router(tokens).weights(ids), self.scales(ids)
        return Interval(due.exact * scales, due.reach * abs(scales)).rounded(self.gating.expert_scale is not None)

    def read_from(self, out: Tensor, tokens: Ints, expert: Callable[[int], Expert]) -> tuple[Tensor, Tensor]:
        """The valid choice [n,K] that the routed part `out` [n,H] shows, and for which tokens it can show one.

        Real experts' outputs are far from parallel, so a least-squares fit finds the weight of each contender. Where
        it finds no valid choice, the oracle's own stands, and the comparison fails.
        """
        router, top_k, hidden = self.router(tokens), self._top_k, out.shape[1]
        contenders, ids = router.contenders(top_k), router.choice(top_k)
        readable = contenders.sum(dim=1) <= min(top_k + _MOST_RIVALS, hidden // 2)
        at = readable.nonzero().flatten()
        width = int(contenders[at].sum(dim=1).max()) if len(at) else 1
        seen = ids.clone()
        for part in at.split(max(1, _OUTPUTS_AT_ONCE // (width * hidden))) if len(at) else ():
            some = tokens[part.cpu().numpy()]
            real, rivals = contenders[part].byte().topk(width, dim=1)
            x, shares = self.x(some), self.router(some).weights(rivals).exact
            outputs = x.new_zeros(len(part), width, hidden)
            for number in rivals[real > 0].unique().tolist():
                token, place = ((rivals == number) & (real > 0)).nonzero(as_tuple=True)
                outputs[token, place] = expert(number).output(x[token], shares[token, place, None])
            lengths = outputs.norm(dim=2, keepdim=True).clamp(min=torch.finfo(torch.float64).tiny)
            outputs /= lengths
            fit = torch.linalg.pinv(outputs @ outputs.mT, hermitian=True) @ outputs @ out[part, :, None]
            sizes = (fit / lengths)[:, :, 0].abs().nan_to_num(0.0).masked_fill(real == 0, -1.0)
            seen[part] = rivals.gather(1, sizes.topk(top_k, dim=1).indices)
        return seen.where(router.allows(seen)[:, None], ids), readable

    def choose(self, parts: list[Ints]) -> tuple[Ints, np.ndarray]:
        """A valid choice for each token, and whether it is the only one."""
        ids, certain = [np.zeros((0, self._top_k), np.int64)], [np.zeros(0, bool)]
        for router in map(self.router, parts):
            choice = router.choice(self._top_k)
            ids.append(choice.cpu().numpy())
            certain.append((router.is_certain(choice) & ~router.may_divide_by_zero(choice)).cpu().numpy())
        return np.concatenate(ids), np.concatenate(certain)
