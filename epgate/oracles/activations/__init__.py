"""Each activation's formula, slopes and error bounds, by name."""

from collections.abc import Callable

from epgate.oracles.activations.formula import Formula
from epgate.oracles.activations.geglu import geglu
from epgate.oracles.activations.relu2 import relu2
from epgate.oracles.activations.situ import situ
from epgate.oracles.activations.swiglu import swiglu
from epgate.oracles.activations.swiglu_clamp import swiglu_clamp
from epgate.oracles.activations.swiglu_clamp_after import swiglu_clamp_after
from epgate.oracles.activations.swiglu_oai import swiglu_oai

FORMULAS: dict[str, Callable[..., Formula]] = {
    "swiglu": swiglu,
    "swiglu-clamp": swiglu_clamp,
    "swiglu-clamp-after": swiglu_clamp_after,
    "swiglu-oai": swiglu_oai,
    "situ": situ,
    "geglu": geglu,
    "relu2": relu2,
}


def formula_of(name: str, **constants: float | None) -> Formula:
    """A constant that the formula does not use is None, or is left out."""
    return FORMULAS[name](**{key: value for key, value in constants.items() if value is not None})
