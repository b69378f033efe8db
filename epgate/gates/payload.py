"""Does every BF16 bit pattern survive, and does NaN or infinity stay in its own token?"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from epgate.gates import fields
from epgate.gates.batch import Batch, random_batch
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.context import RankContext
from epgate.gates.flight import BOTH
from epgate.gates.round_trip import fly_unless_refused, gradients_if_any, new_flight, round_trip

POISON_EVERY = 5


def cases(setting: CaseBuilder) -> Iterator[Case]:
    # Enough tokens that every rank holds a poisoned one.
    enough = {"max_tokens": max(setting.geometry.max_tokens, POISON_EVERY)}
    if setting.routing == "dropped-slots":
        yield setting.case("NaN and infinite weights on inactive slots", sizes=enough, poison="inactive weights")
        yield setting.case("NaN outputs beside inactive slots", sizes=enough, poison="outputs")
        return
    hidden = setting.width(512 + fields.STAMP)
    tokens = -(-(2**16) // (setting.world * max(hidden - fields.STAMP, 1)))
    sizes = {"hidden": hidden, "max_tokens": tokens, "top_k": min(setting.geometry.top_k, 2)}
    yield setting.case("every bit pattern", sizes=sizes, poison="patterns")
    yield setting.case("NaN and infinite tokens", sizes=enough, poison="outputs", wants=BOTH)
    yield setting.case("NaN and infinite gradients", sizes=enough, poison="gradients", wants=BOTH)
    yield setting.case("NaN and infinite weights", sizes=enough, poison="weights")


def batch(scene: InputSpec) -> Batch:
    plain, poison = random_batch(scene), scene.case.params["poison"]
    # No zero weights: whether 0 times infinity is skipped or NaN is not the question here.
    plain = replace(plain, weights=plain.weights.abs().clamp(min=0.125))
    moves_bytes = scene.declared.wire == "bf16"
    if poison == "patterns":
        patterns, hidden = fields.patterns(scene.case.geometry.hidden), scene.case.geometry.hidden
        nothing = torch.zeros(hidden, dtype=torch.bfloat16)
        return replace(
            plain,
            x=fields.stamped(patterns) if moves_bytes else plain.x,
            weights=torch.ones_like(plain.weights),
            outputs=lambda tokens, slots: patterns(tokens, slots).where(torch.from_numpy(slots == 0)[:, None], nothing),
        )
    if poison == "outputs":
        x = fields.blanks(fields.stamped(fields.poisoned(plain.x, POISON_EVERY))) if moves_bytes else plain.x
        return replace(plain, x=x, outputs=fields.blanks(fields.poisoned(plain.outputs, POISON_EVERY)))
    if poison == "gradients":
        grad, row_grads = (fields.poisoned(field, POISON_EVERY) for field in (plain.grad, plain.row_grads))
        return replace(plain, grad=grad, row_grads=row_grads)
    junk = torch.tensor([float("nan"), float("inf"), float("-inf")])[torch.arange(plain.weights.numel()) % 3]
    hit = torch.from_numpy(plain.routes.ids < 0)
    if poison == "weights":
        hit[::POISON_EVERY] = True
    return replace(plain, weights=junk.view_as(plain.weights).where(hit, plain.weights))


def run(trial: RankContext) -> None:
    if trial.params["poison"].endswith("weights"):
        wants = gradients_if_any(trial) if trial.params["poison"] == "inactive weights" else ()
        fly_unless_refused(new_flight(trial, trial.open(), batch(trial.scene), wants))
    else:
        round_trip(trial, batch(trial.scene))
