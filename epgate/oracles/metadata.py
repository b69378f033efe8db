"""Grouped-GEMM metadata and E8M0 scale layouts, by plain loops over Python lists."""

Table = list[list[int]]


def carrier_words(scales: Table) -> Table:
    """Signed 32-bit words, with group 4j+b in bits 8b to 8b+7 of word j."""
    return [
        [int.from_bytes(bytes(row[first : first + 4]), "little", signed=True) for first in range(0, len(row), 4)]
        for row in scales
    ]


def scale_tiles(scales: Table, groups: int, gather: list[int]) -> bytearray:
    """The scales of rows `gather` in 512-byte tiles of 128 rows by 4 groups. Unused bytes hold 1."""
    across = (groups + 3) // 4
    tiles = bytearray([1]) * (512 * across * ((len(gather) + 127) // 128))
    for r, row in enumerate(gather):
        for g in range(groups):
            tiles[512 * (r // 128 * across + g // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + g % 4] = scales[row][g]
    return tiles


def routing_metadata(ids: Table, score_bits: Table, experts: int, block: int) -> dict[str, list[int]]:
    """Each index by name, flat. A route is an active slot, numbered by row and then slot. `scores` holds bits."""
    routes, token_offsets = [], [0]
    for row, slots in enumerate(ids):
        routes += [(row, slot) for slot, expert in enumerate(slots) if expert >= 0]
        token_offsets.append(len(routes))
    by_expert: Table = [[] for _ in range(experts)]
    for route, (row, slot) in enumerate(routes):
        by_expert[ids[row][slot]].append(route)

    offsets, ends = [0], []
    gather: list[int] = []
    scatter: list[int] = []
    reverse = [0] * len(routes)
    slot_to_row = [[-1] * len(slots) for slots in ids]
    for members in by_expert:
        for route in members:
            row, slot = routes[route]
            reverse[route] = slot_to_row[row][slot] = len(gather)
            gather.append(row)
            scatter.append(route)
        ends.append(len(gather))
        while len(gather) % block:
            gather.append(0)
            scatter.append(len(routes))
        offsets.append(len(gather))
    return {
        "offsets": offsets,
        "ends": ends,
        "gather": gather,
        "scatter": scatter,
        "reverse": reverse,
        "token_offsets": token_offsets,
        "source": [row * len(ids[row]) + slot for row, slot in routes],
        "slot_to_row": [place for slots in slot_to_row for place in slots],
        "scores": [score_bits[row][slot] for row, slot in routes] + [0] * (len(gather) - len(routes)),
    }
