"""Are transposed and otherwise wrong shapes and dtypes refused, with the inputs unchanged?

A transposed argument has no right answer, and neither has what the kind's driver lists in `must_refuse`. Any other
form holds the same values, so it may be answered rightly instead.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import A_REFUSAL, Abandoned, RankContext, SubjectError
from epgate.gates.core.driver import Instance, Role, batch_of, driver_of
from epgate.subjects.protocols import REFUSALS

Errors = tuple[type[BaseException], ...]

WRONGS: dict[str, Callable[[Tensor], Tensor]] = {
    # A square matrix has no wrong transpose, and how many rows a rank receives is not ours to choose.
    "transposed": lambda t: t.mT.contiguous() if t.shape[-2] != t.shape[-1] else t.flatten(),
    "a transposed view": lambda t: t.mT,
    "with its first two axes exchanged": lambda t: t.transpose(0, 1).contiguous(),
    "flattened": lambda t: t.flatten(),
    "with a third axis": lambda t: t[..., None],
    "one row too long": lambda t: torch.cat([t, t.new_zeros(1, *t.shape[1:])]),
    "one row short": lambda t: t[:-1].clone(),
    "twice as wide": lambda t: torch.cat([t, t], dim=-1),
    "half as wide": lambda t: t[..., : t.shape[-1] // 2].contiguous(),
    "one column short": lambda t: t[..., :-1].contiguous(),
    "as FP32": Tensor.float,
    "as FP16": Tensor.half,
    "as BF16": Tensor.bfloat16,
    "as FP64": Tensor.double,
    "as int32": Tensor.int,
}
ASKED: dict[Role, tuple[str, ...]] = {
    "rows": ("transposed", "as FP32"),
    "ids": ("transposed", "flattened", "as FP32"),
    "weights": ("transposed", "flattened", "as BF16", "as FP64"),
    "stack": ("transposed", "flattened", "as FP32"),
    "offsets": ("as FP32",),
    "accumulator": ("transposed",),
    "logits": ("transposed", "flattened", "as BF16", "as FP64"),
    "scales": ("transposed",),
    "bias": ("one row too long", "as FP64"),
}


def cases(builder: CaseBuilder) -> Iterator[Case]:
    driver = driver_of(builder.declared.kind)
    sizes, arguments = driver.sizes("shapes", builder), driver.arguments_of(builder.geometry)
    for names in dict.fromkeys([*arguments, *driver.must_refuse]):
        asked = ASKED[arguments[names]] if names in arguments else ()
        for wrong in dict.fromkeys([*asked, *driver.must_refuse.get(names, ())]):
            yield builder.case(f"{names} {wrong}", sizes=sizes, names=names.split(" and "), wrong=wrong)


def require_refusal(call: Call[Any], name: str, errors: Errors = REFUSALS) -> SubjectError:
    """The stage that takes this argument must raise one of `errors`, and leave the inputs unchanged."""
    call.forbidden, call.inspect = (name, call.context.case.label), False
    if refusal := _attempt(call, errors):
        return refusal
    raise RuntimeError(f"no stage takes {name}")


def _attempt(call: Call[Any], errors: Errors) -> SubjectError | None:
    try:
        call.run()
    except SubjectError as error:
        problem = f"{call.context.case.label} raised {error}; required {A_REFUSAL}"
        if not call.check.that(error.stage, isinstance(error.cause, errors), problem, "refusal"):
            raise Abandoned from error
        return error
    return None


def require_usable(instance: Instance, refusal: SubjectError) -> None:
    """A refusal leaves the instance fit for use, unless it leaves a dispatch without its combine."""
    if refusal.stage != "combine" or not instance.on_ranks:
        instance.check.step += 1
        instance.call(batch_of(instance.spec, "exact")).run()


def run(context: RankContext) -> None:
    instance, names, wrong = Instance(context), context.params["names"], context.params["wrong"]
    driver, call = instance.driver, instance.call(batch_of(context.spec))
    call.present = lambda name, tensor: WRONGS[wrong](tensor) if name in names else tensor
    refusal: SubjectError | None
    if wrong in driver.must_refuse.get(" and ".join(names), ()):
        refusal = require_refusal(call, names[0])
    elif wrong == "transposed":
        # PyTorch's own errors protect the caller just as well.
        call.any_form = True
        role = driver.arguments_of(context.geometry)[names[0]]
        errors = (*REFUSALS, RuntimeError) if role == "stack" else (Exception,)
        refusal = require_refusal(call, names[0], errors)
    else:
        call.any_form, call.inspect = True, False
        refusal = _attempt(call, (Exception,))
    if refusal and wrong == "transposed":
        require_usable(instance, refusal)
