"""Do all 256 E8M0 bytes survive in every position of a carrier word, and are widths that do not fit refused?"""

from collections.abc import Iterator

import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import axes
from epgate.gates.core.context import RankContext
from epgate.oracles.metadata import carrier_words
from epgate.subjects.protocols import ceil_div

LAYOUTS = ("contiguous", "float8_e8m0fnu", "column-major", "odd address", "no rows", "one row")


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for groups in sorted({4, 12, 4 * ceil_div(builder.geometry.hidden, 128)}):
        yield builder.case(f"{groups} scales a row", groups=groups)
    yield builder.case("widths that do not fit")


def every_byte(rows: int, groups: int) -> Tensor:
    """Any 256 consecutive rows hold every byte in every column. The odd steps keep the columns apart."""
    row, group = torch.arange(rows)[:, None], torch.arange(groups)
    return ((row * (2 * group + 1) + row // 256 + 67 * group) % 256).to(torch.uint8)


def off_by_a_byte(scales: Tensor) -> Tensor:
    return torch.cat([scales.new_zeros(1), scales.flatten()])[1:].view(scales.shape)


def run(context: RankContext) -> None:
    subject = context.open()
    if "groups" in context.params:
        for layout in LAYOUTS:
            _round_trip(context, subject, context.params["groups"], layout)
        return
    pack = context.call("setup", getattr, subject, "pack_scales")
    for groups in (1, 2, 3, 5, 6, 7, 90):
        # Four rows hold whole words in all, so a flat reinterpretation would take them.
        context.refuses("dispatch", f"{groups} scales a row", pack, scales=every_byte(4, groups).to(context.device))
    context.refuses("dispatch", "FP32 scales", pack, scales=torch.full((4, 4), 1.5, device=context.device))


def _round_trip(context: RankContext, subject: object, groups: int, layout: str) -> None:
    # Words of four equal bytes too: read as FP32 they include a NaN, and as int32 both 0 and -1.
    scales = torch.cat([every_byte(256, groups), every_byte(256, 1).expand(-1, groups)])
    scales = scales[: {"no rows": 0, "one row": 1}.get(layout)]
    want = torch.tensor(carrier_words(scales.tolist()), dtype=torch.int32).view(len(scales), groups // 4)
    given, carried = scales.to(context.device, copy=True), want.to(context.device, copy=True)
    if layout == "column-major":
        given, carried = given.T.contiguous().T, carried.T.contiguous().T
    elif layout == "odd address":
        given = off_by_a_byte(given)
    elif layout == "float8_e8m0fnu":
        given = given.view(torch.float8_e8m0fnu)

    for method, argument, due, unit in (
        ("pack_scales", given, want, "word"),
        ("unpack_scales", carried, scales, "group"),
    ):
        with context.unchanged("dispatch", scales=argument):
            got = context.call("dispatch", context.call("setup", getattr, subject, method), argument)
        what = f"the result of {method} ({layout})"
        if context.check.tensor("dispatch", what, got, due.shape, due.dtype):
            context.check.output(got)
            context.check.bits("dispatch", what, got, due, axes("row", unit))
