"""A subject hears of its cases' geometries before the first of them, and only its cases give a verdict."""

SUBJECT = """
from epgate.subjects.transports.all_to_all import AllToAll


class Prepared(AllToAll):
    announced = None

    @classmethod
    def prepare_for(cls, group, geometries, device):
        cls.announced = geometries

    def receipt_notes(self):
        return [f"announced: {self.announced and [geometry.hidden for geometry in self.announced]}"]


class Unprepared(Prepared):
    @classmethod
    def prepare_for(cls, group, geometries, device):
        cls.announced = geometries
        raise RuntimeError("no compiler")
"""


def test_it_is_told_each_geometry_once_and_may_fail_to_prepare(measure, tmp_path):
    (tmp_path / "mine.py").write_text(SUBJECT)
    subjects, gates = ["mine.py:Prepared", "mine.py:Unprepared"], ["delivery", "world-invariance"]
    receipts = measure(0, subject=subjects, world=[1], gate=gates, routing=["balanced"])
    notes = {receipt.subject.code.entry: "\n".join(receipt.results[0].notes) for receipt in receipts}
    assert notes["Prepared"] == f"announced: [{receipts[0].setting.geometry.hidden}, 64]"
    assert "announced: None" in notes["Unprepared"] and "RuntimeError: no compiler" in notes["Unprepared"]
