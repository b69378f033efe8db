"""The published format. The receipts in format1/ came from a real run, and every later version must read them."""

import base64
import json
import shutil
from pathlib import Path

import pytest

from epgate.harness.commands.inspect import inspect
from epgate.harness.commands.verify import verify
from epgate.receipts import envelope
from epgate.receipts.schema import Receipt


@pytest.fixture
def kept(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "kept")


@pytest.mark.parametrize(
    ("file", "old", "new", "code"),
    [
        ("policy.toml", "", "", 0),
        ("policy.toml", ":Sound", ":Faulty", 1),
        ("policy.toml", "[1, 2]", "[1, 2, 4]", 3),
        ("policy.toml", '"delivery"', '"delivery", "gradients"', 3),
        ("exchange.py", "values", "parts", 3),
    ],
)
def test_receipts_of_format_1_are_judged_as_when_they_were_made(project, kept, file, old, new, code):
    (kept / file).write_text((kept / file).read_text().replace(old, new))
    assert project.call(verify, [kept / "receipts"], kept / "policy.toml").code == code


def test_receipts_of_format_1_are_shown(project, kept):
    report = project.call(inspect, [kept / "receipts"], as_json=True, trust=[kept / "key.pub"]).json
    assert (len(report["receipts"]), report["totals"]["passed"], report["totals"]["failed"]) == (4, 6, 6)


def holds(whole, part):
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_receipts_of_format_1_open_whole_and_are_never_signed_again(project, kept):
    paths = sorted((kept / "receipts").iterdir())
    assert len(paths) == 4
    for path in paths:
        signed = json.loads(base64.b64decode(json.loads(path.read_bytes())["payload"]))["predicate"]
        receipt = envelope.open_unchecked(path.read_bytes()).receipt
        assert holds(receipt.model_dump(mode="json"), signed)
        with pytest.raises(ValueError, match="format 1"):
            envelope.seal(receipt, project.signing.signer)


def test_the_published_schema_is_the_one_that_is_enforced(repository):
    published = json.loads((repository / "epgate/receipts/receipt-v2.schema.json").read_text())
    assert {
        key: value for key, value in published.items() if key not in ("$schema", "$id")
    } == Receipt.model_json_schema()
