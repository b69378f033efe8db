"""Text that was copied from a web page or a chat is refused with its cause, by all three readers."""

import pytest

from epgate.harness.admission.policy_file import read_policy
from epgate.harness.errors import UsageError
from epgate.harness.inputs.models import read_model
from epgate.harness.inputs.routing_file import read_routing

READERS = {
    "config.json": lambda path: read_model(str(path)),
    "trace.jsonl": lambda path: read_routing(path, 4, 2),
    "policy.toml": read_policy,
}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("config.json", '```json\n{"hidden": 8}\n```\n', "Markdown code fence"),
        ("trace.jsonl", '\n```\n{"topk_ids": [0, 1]}\n```\n', "Markdown code fence"),
        ("policy.toml", '```toml\ntrust = ["ci.pub"]\n```\n', "Markdown code fence"),
        ("config.json", '{"hidden":\xa08}', "line 1, column 11: .* no-break space"),
        ("trace.jsonl", '{"topk_ids": [0, 1]}\n{\u201ctopk_ids\u201d: [0, 1]}\n', "line 2, .* left double quotation"),
        ("policy.toml", 'trust\xa0= ["ci.pub"]\n', "line 1, .* no-break space"),
        ("trace.jsonl", '// exported\n{"topk_ids": [0, 1]}\n', "line 1, .* JSON has no comments"),
    ],
)
def test_the_cause_is_named(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=cause):
        READERS[name](tmp_path / name)
