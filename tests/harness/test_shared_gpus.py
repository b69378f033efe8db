"""How ranks that share a GPU are connected. CUDA and the ranks are stood in for."""

import os
from types import SimpleNamespace

import pytest
import torch

from epgate.harness.ranks import devices
from epgate.harness.ranks import messages as m
from epgate.harness.ranks.pool import Replies
from epgate.harness.run import case_runner
from epgate.harness.run.request import Request


@pytest.mark.parametrize(
    "version, shared, variable, words",
    [
        ((2, 28, 9), False, None, "NCCL 2.28.9"),
        ((2, 28, 9), True, "NCCL_HOSTID", "NCCL 2.28.9, over sockets"),
        ((2, 30, 7), True, "NCCL_MULTI_RANK_GPU_ENABLE", "NCCL 2.30.7, with several ranks on one GPU"),
    ],
)
def test_the_receipt_says_how_nccl_ran(monkeypatch, version, shared, variable, words):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "nccl_version", lambda: version)
    assert devices.set_up_nccl(3, torch.device("cuda", 0), shared).startswith(words)
    assert {"NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"} & os.environ.keys() == {variable} - {None}
    assert ("NCCL_IB_DISABLE" in os.environ) == shared


@pytest.mark.parametrize("gpu_ids, shared", [("ab", False), ("aa", True)])
def test_gpus_are_shared_only_if_their_ids_say_so(monkeypatch, gpu_ids, shared):
    orders = []

    def ask(order, expected, seconds, stop_when_idle):
        orders.append(order)
        if expected is not m.Placement:
            return Replies(2)
        return Replies(2, {rank: m.Placement(node="n", gpu="H200", gpu_id=gpu) for rank, gpu in enumerate(gpu_ids)})

    monkeypatch.setattr(case_runner, "RankPool", lambda *_: SimpleNamespace(nodes=["n", "n"], ask=ask))
    subject = SimpleNamespace(request=Request(device="cuda"), backend=None, seen=[])
    runner = case_runner.CaseRunner(SimpleNamespace(rendezvous=m.Rendezvous), subject, 2, True)
    assert runner.run("module", None, 0).verdict == "not_measured"
    assert [order.shared_gpu for order in orders if isinstance(order, m.JoinGroup)] == [shared]
