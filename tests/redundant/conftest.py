import json
import os
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def load_table(tmp_path):
    """Of 64 experts: the one that is named, or else a skewed one from a seed."""
    if named := os.environ.get("EPGATE_TEST_LOAD_TABLE"):
        return Path(named).resolve()
    loads = 1 + 1000 * np.random.default_rng(0).dirichlet(np.full(64, 0.3), 3)
    (path := tmp_path / "loads.json").write_text(json.dumps({"logical_count": loads.astype(int).tolist()}))
    return path
