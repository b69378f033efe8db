import json
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

from epgate.gates.capture import gate
from epgate.gates.core.context import Abandoned
from epgate.harness.inputs.capture import Capture
from epgate.harness.inputs.models import read_model
from epgate.harness.inputs.project import make_request
from epgate.harness.ranks.conformance import declaration_of
from epgate.harness.run.captured import CapturePlanner
from epgate.subjects.protocols import block_shapes


@pytest.fixture
def config(tmp_path):
    """The path of a small config.json of a family."""

    def write(model_type="qwen3_moe", hidden=96, experts=16, top_k=4, intermediate=40, **more):
        sizes = {"hidden_size": hidden, "num_experts": experts, "num_experts_per_tok": top_k}
        fields = {"model_type": model_type, **sizes, "moe_intermediate_size": intermediate, **more}
        (path := tmp_path / f"{model_type}.json").write_text(json.dumps(fields))
        return str(path)

    return write


@pytest.fixture
def real_run(config):
    """Tensors such as a model has: heavy tails, columns of outliers, and tokens that repeat."""

    def make(model=None, tokens=48, seed=0):
        geometry, random = read_model(model or config()).geometry(tokens), torch.Generator().manual_seed(seed)

        def normal(*shape):
            return torch.randn(shape, generator=random)

        x = normal(tokens, geometry.hidden) * normal(tokens, geometry.hidden).mul(0.5).exp()
        x[:, 5] *= 8
        x[-2:] = x[:1]
        found = {"x": x.bfloat16()}
        for name, shape in block_shapes(geometry).items():
            scale = shape[-1] ** -0.5 if name.startswith(("w_", "shared")) else 0.1
            values = normal(*shape) * scale + (name == "expert_scale")
            found[name] = values if name == "router_bias" else values.bfloat16()
        weights, ids = normal(tokens, geometry.experts).softmax(dim=1).topk(geometry.top_k)
        return found | {"expert_ids": ids, "weights": weights / weights.sum(dim=1, keepdim=True)}

    return make


@pytest.fixture
def planned(tmp_path):
    """The plans of a run on these tensors, or on this file, with no process started."""

    def plan(subject, tensors, **options):
        path = tmp_path / "run.pt" if isinstance(tensors, dict) else tensors
        if isinstance(tensors, dict):
            torch.save(tensors, path)
        request = make_request(subjects=["mine"], capture=str(path), **options)
        info = SimpleNamespace(request=request, spec=SimpleNamespace(given="mine", name="mine"))
        probe = SimpleNamespace(subject=info, obstacle=lambda world, geometry: None)
        capture = Capture(request.capture, request.checkpoint, request.layer, request.model)
        (scratch := tmp_path / f"scratch{len(list(tmp_path.iterdir()))}").mkdir()
        cluster = SimpleNamespace(scratch=scratch, nodes=["here"])
        return list(CapturePlanner(capture, probe, declaration_of(subject, {}), cluster).plans(request.worlds or [1]))

    return plan


@pytest.fixture
def judged(planned, context_of):
    """By gate, the first thing that is wrong with a subject on a capture. `notes` gets the cases' notes."""

    def run(subject, tensors, notes=None, **options):
        found, (plan,) = {}, planned(subject, tensors, **options)
        for mode in (mode for mode in plan.modes if not mode.barred):
            assert mode.cases, mode.skip
            for case in mode.cases:
                context = context_of(subject, case, 3)
                with suppress(Abandoned):
                    gate.run(context)
                assert context.check.elements > 1
                if context.check.findings:
                    found.setdefault(mode.gate.name, context.check.findings[0].message)
                if notes is not None:
                    notes += context.notes
        return found

    return run
