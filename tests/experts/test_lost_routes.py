"""A layer that drops routes without saying so is told the declaration with which it passes."""

import json
import re

import numpy as np
import pytest
import torch

from epgate.oracles.capacity import Load, Queues
from epgate.subjects.faults.experts_sound import LoopOnRanks

CAPACITIES = [
    {"per": "sender-expert", "keeps": "first", "factor": 1.0},
    {"per": "sender-expert", "keeps": "first-slots", "factor": 0.75},
    {"per": "sender-expert", "keeps": "heaviest", "factor": 1.0},
    {"per": "sender-rank", "keeps": "first", "factor": 0.5},
]


def dropping(capacity, limits=None):
    class Layer(LoopOnRanks):
        def forward(self, x, expert_ids, weights, *stacks):
            homes, counts = np.zeros(self.geometry.experts, np.int64), np.array([len(x)])
            load = Load(expert_ids.numpy(), weights.detach().numpy(), counts, homes, self.geometry.max_tokens)
            self.lost = torch.from_numpy(~Queues(load, **capacity).kept()) & (expert_ids >= 0)
            return super().forward(x, expert_ids.masked_fill(self.lost, -1), weights, *stacks)

        def dropped(self):
            return self.lost

    Layer.limits = limits or {}
    return Layer


@pytest.mark.parametrize("capacity", CAPACITIES, ids=lambda capacity: "-".join(map(str, capacity.values())))
def test_the_line_that_it_is_told_makes_it_pass(capacity, first_finding):
    said = first_finding(dropping(capacity), "forward")
    limits = json.loads(re.search(r"declare limits = (\{.*\}\}).*, and add dropped\(self\)$", said)[1])
    assert limits == {"capacity": capacity}
    assert first_finding(dropping(capacity, limits), "capacity") is None


def test_routes_that_are_lost_in_another_way_get_no_such_advice(first_finding):
    class LosesEveryThirdToken(LoopOnRanks):
        def routes(self, expert_ids):
            return super().routes(expert_ids.masked_fill(torch.arange(len(expert_ids))[:, None] % 3 == 0, -1))

    assert "capacity" not in first_finding(LosesEveryThirdToken, "forward")
