"""A block's routing of real tokens, many of which lie so near a tie that either choice is sound."""

import math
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
_RIDGE = 2.0**-30  # keeps the fit finite for outputs that are parallel or zero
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

    def scales(self, ids: Tensor) -> Tensor:
        scale = self.gating.expert_scale
        return self.weight.new_ones(()) if scale is None else scale.to(self._device).double()[ids]

    def shares(self, tokens: Ints, ids: Tensor) -> Interval:
        due, scales = self.router(tokens).weights(ids), self.scales(ids)
        return Interval(due.exact * scales, due.reach * scales.abs()).rounded(self.gating.expert_scale is not None)

    def read_from(
        self, out: Tensor, shared: Tensor, tokens: Ints, expert: Callable[[int], Expert], noise: float
    ) -> tuple[Tensor, Tensor]:
        """The valid choice [n,K] that `out` [n,H] shows beside its `shared` part, and for which tokens it can show one.

        Real experts' outputs are far from parallel, so a least-squares fit finds how much of each contender's there
        is. Where it finds no valid choice, the oracle's own stands, and the comparison fails. `noise` is a sound
        output's relative error. Whether a token can be read does not depend on `out`.
        """
        router, top_k, hidden = self.router(tokens), self._top_k, out.shape[1]
        contenders, ids = router.contenders(top_k), router.choice(top_k)
        readable, seen = contenders.sum(dim=1) <= top_k + _MOST_RIVALS, ids.clone()
        at = readable.nonzero().flatten()
        width = int(contenders[at].sum(dim=1).max()) if len(at) else 1
        for part in at.split(max(1, _OUTPUTS_AT_ONCE // (width * hidden))) if len(at) else ():
            real, rivals = contenders[part].byte().topk(width, dim=1)
            outputs = self._outputs(tokens[part.cpu().numpy()], rivals, real > 0, expert)
            lengths = outputs.norm(dim=2)
            outputs /= lengths.clamp(min=torch.finfo(torch.float64).tiny)[:, :, None]
            inverse = torch.linalg.inv(outputs @ outputs.mT + _RIDGE * torch.eye(width, device=out.device))
            fit = (inverse @ outputs @ (out[part] - shared[part])[:, :, None])[:, :, 0] / lengths
            seen[part] = rivals.gather(1, fit.nan_to_num(0.0).masked_fill(real == 0, -math.inf).topk(top_k).indices)
            # The error that falls along one direction must be under half of what only that contender adds.
            error = REACH * noise * torch.hypot(lengths.norm(dim=1), shared[part].norm(dim=1)) / math.sqrt(hidden)
            apart = lengths / inverse.diagonal(dim1=1, dim2=2).sqrt()
            readable[part] = ((apart > 2 * error[:, None]) | (real == 0)).all(dim=1)
        return seen.where(router.allows(seen)[:, None], ids), readable

    def _outputs(self, tokens: Ints, rivals: Tensor, real: Tensor, expert: Callable[[int], Expert]) -> Tensor:
        """[n,C,H]: what each of the `real` ones among the `rivals` [n,C] would add, were they all chosen."""
        x, shares = self.x(tokens), self.router(tokens).weights(rivals).exact * self.scales(rivals)
        outputs = x.new_zeros(*rivals.shape, x.shape[1])
        for number in rivals[real].unique().tolist():
            token, place = ((rivals == number) & real).nonzero(as_tuple=True)
            outputs[token, place] = expert(number).output(x[token], shares[token, place, None])
        return outputs

    def choose(self, parts: list[Ints]) -> tuple[Ints, np.ndarray]:
        """A valid choice for each token, and whether it is the only one."""
        ids, certain = [np.zeros((0, self._top_k), np.int64)], [np.zeros(0, bool)]
        for router in map(self.router, parts):
            choice = router.choice(self._top_k)
            ids.append(choice.cpu().numpy())
            certain.append((router.is_certain(choice) & ~router.may_divide_by_zero(choice)).cpu().numpy())
        return np.concatenate(ids), np.concatenate(certain)
