from pathlib import Path

HERE = Path(__file__).parent


def test_every_check_holds_on_every_rank(on_ranks):
    assert on_ranks(HERE / "layer_ranks.py", 4) == 4


def test_it_passes_the_gates_over_either_transport(measure):
    gates = ["arithmetic", "gradients", "main-grad", "invariance", "training"]
    subjects = ["deepep-bridge", f"{HERE / 'imitated_layer.py'}:Strict"]
    receipts = measure(0, subject=subjects, world=[2], gate=gates, routing=["balanced"])
    assert len(receipts) == 2
