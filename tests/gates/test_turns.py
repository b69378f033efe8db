from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from epgate.gates.core.turns import busy_ranks


@pytest.mark.parametrize(
    ("shared_gpu", "elements", "busy"),
    [
        (True, [2**31, 0, 2**30, 0], [0, 2]),
        (False, [2**31, 0, 2**30, 0], []),
        (True, [2**27, 0, 0, 0], []),
        (True, [2**30, 2**30 + 5, 2**30, 2**30], []),
    ],
)
def test_only_a_large_uneven_load_on_a_shared_gpu_is_waited_for(shared_gpu, elements, busy):
    assert busy_ranks(SimpleNamespace(shared_gpu=shared_gpu), np.array(elements)) == busy


def test_ranks_wait_for_the_busy_one_but_not_for_ever(on_ranks):
    assert on_ranks(Path(__file__).with_name("turns_on_ranks.py"), 4) == 4
