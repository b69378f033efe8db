"""Chooses, of the data that the ranks saw in modules, what a trainer's modules must hold too."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from epgate.harness.provenance import sources
from epgate.harness.provenance.places import home
from epgate.harness.provenance.settled import settled_names
from epgate.receipts.schema import Values


def bound_values(
    events: Iterable[Sequence[str]], names: Mapping[str, str], *, files_differ: bool
) -> tuple[tuple[Values, ...], set[str]]:
    """The values, and the names of the subject's own that are left out. `names` gives each bound file's name."""
    looks: dict[tuple[str, str], list[dict[str, str]]] = defaultdict(list)
    for path, module, look in events:
        if path in names or home(path) == "library":
            looks[path, module].append(json.loads(look))
    settled = settled_names({module: sources.content(path) for path, module in looks}, files_differ=files_differ)
    found, left_out = [], set()
    for (path, module), (first, *others) in sorted(looks.items()):
        data = settled[module].keys() & {name for each in (first, *others) for name in each}
        steady = {n for n in data & first.keys() if all(each.get(n) == first[n] for each in others)}
        kept = sorted(name for name in steady if settled[module][name])
        if path in names:
            left_out |= data.difference(kept)
        if kept:
            digests = tuple((name, first[name]) for name in kept)
            found.append(Values(holder=names.get(path, module), in_library=path not in names, digests=digests))
    return tuple(found), left_out
