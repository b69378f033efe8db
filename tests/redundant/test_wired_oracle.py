import pytest
import torch

from epgate.gates.core.case import Case, InputSpec, RoutingSample
from epgate.gates.redundant.inputs import wired, wired_batch
from epgate.oracles.layer import moe_layer
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry


@pytest.mark.parametrize(("hidden", "intermediate"), [(1, 3), (24, 8), (515, 2)])
def test_wired_experts_agree_with_the_dense_fp64_layer(hidden, intermediate):
    case = Case("", Geometry(hidden, 4, 2, intermediate, 20), RoutingSample("balanced"))
    scene = InputSpec(case, 2, 7, Declaration(kind="redundant"))
    experts = wired(scene)
    batch = wired_batch(scene, experts)
    ids = torch.from_numpy(batch.routes.ids)
    tokens, slots = (part.numpy() for part in (ids >= 0).nonzero(as_tuple=True))
    x, grad = batch.x(tokens, slots), batch.grad(tokens, slots)
    w_gate_up, w_down = experts.weights(torch.arange(4))
    dense, _ = moe_layer(x[::2], ids, batch.weights, lambda e: (w_gate_up[e], w_down[e]), grad[::2])

    def same(exact, reference):
        assert reference.any()
        torch.testing.assert_close(exact.double(), reference, rtol=0, atol=1e-8)

    same((batch.outputs(tokens, slots).view(40, 2, -1) * batch.weights[:, :, None]).sum(1), dense.out)
    same(batch.row_grads(tokens, slots).view(40, 2, -1).double().sum(1), dense.d_x)
    d_y = grad * batch.weights.view(-1, 1)
    for expert in dense.d_down:
        mine = ids.flatten() == expert
        d_gate, d_up, d_down = experts.weight_gradient(x[mine], expert, d_y[mine])
        same(torch.cat([d_gate, d_up]), dense.d_gate_up[expert])
        same(d_down, dense.d_down[expert])
