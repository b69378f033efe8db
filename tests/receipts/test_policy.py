"""A policy that is not understood to the last word admits nothing."""

import re

import pytest

from epgate.harness.commands.verify import verify
from epgate.receipts.policy import Policy, Rule, parse_policy
from epgate.subjects.registry import DEFAULT

TRUST = 'trust = ["ci.key.pub"]\n'
RULE = '[[require]]\nsubject = "mine.py:Mine"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("# nothing yet\n", "empty"),
        (TRUST, "no [[require]]"),
        (TRUST + "require = []", "empty list"),
        (RULE, "no `trust`"),
        ("trust = []\n" + RULE, "empty list"),
        (TRUST + "[[require]]\nworld = 8", "no `subject`"),
        (TRUST + RULE + "worlds = [8]", "did you mean 'world'"),
        (TRUST + RULE + 'gate = "delivery"', "did you mean 'gates'"),
        (TRUST + RULE.replace("require", "requires"), "did you mean 'require'"),
        (TRUST + "max_age_days = 3\n" + RULE, "did you mean 'max_age'"),
        (RULE + TRUST, "belongs above"),
        (TRUST + RULE + "world = []", "empty list"),
        (TRUST + RULE + "gates = []", "empty list"),
        (TRUST + RULE + "routing = []", "empty list"),
        (TRUST + RULE + "world = 0", "greater than 0"),
        (TRUST + RULE + "world = true", "whole number"),
        (TRUST + RULE + "world = 8.5", "fractional"),
        (TRUST + RULE + 'device = "gpu"', "'cpu' or 'cuda'"),
        (TRUST + RULE + 'gates = ["delivry"]', "did you mean 'delivery'"),
        (TRUST + RULE + 'routing = ["hot_expert"]', "did you mean 'hot-expert'"),
        (TRUST + RULE + 'model = "olmo"', "no preset"),
        (TRUST + RULE + 'accept_limits = ["backwards"]', "did you mean 'backward'"),
        (TRUST + RULE + "max_age = 30", "unit"),
        (TRUST + RULE + 'max_age = "0d"', "positive"),
        (TRUST + RULE + 'max_age = "3 months"', "unit"),
        (TRUST + RULE + "options = { scale = nan }", "finite"),
        (TRUST + RULE + "world = 8\nworld = 16", "not valid TOML"),
        (TRUST + "x = " + "[" * 5000, "not valid TOML"),
        (TRUST + RULE.replace("mine.py:Mine", "all-to-al"), "Did you mean 'all-to-all'"),
        (TRUST + RULE.replace("mine.py", "gone.py"), "does not exist"),
        (TRUST.replace(".pub", "") + RULE, "private key"),
        (TRUST.replace("ci.key.pub", "mine.py") + RULE, "not a public key"),
        (TRUST.replace("ci.", "gone.") + RULE, "cannot be read"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_policy_is_bad_usage(project, text, message):
    project.measure()
    (project.folder / "policy.toml").write_text(text)
    said = project.call(verify, [project.out], project.folder / "policy.toml")
    assert said.code == 2
    assert message in said.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_policy_saved_on_windows_reads_the_same(project, encoding):
    policy = project.policy("world = [8.0, 16]")
    policy.write_bytes(policy.read_text().replace("\n", "\r\n").encode(encoding))
    project.measure(8)
    assert project.call(verify, [project.out], policy).code == 3
    project.measure(16)
    assert project.call(verify, [project.out], policy).code == 0


def test_the_manual_names_every_key_and_its_policy_admits(project, repository):
    manual = (repository / "docs/receipts.md").read_text()
    assert [
        key for key in (*Policy.model_fields.keys() - {"require"}, *Rule.model_fields) if f"`{key}`" not in manual
    ] == []
    text = re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]
    policy = project.folder / "policy.toml"
    policy.write_text(text.replace("keys/ci", "ci.key").replace("my_transport.py:MyTransport", "mine.py:Mine"))
    project.measure(2)
    assert project.call(verify, [project.out], policy).code == 0


def test_the_workflows_policy_is_valid_and_our_own_requires_all_of_the_default_run(repository):
    parse_policy((repository / "examples/github-actions/policy.toml").read_text())
    rules = parse_policy((repository / ".ci/policy.toml").read_text()).require
    assert {rule.subject for rule in rules if not (rule.gates or rule.routing or rule.direction)} >= set(DEFAULT)


def test_trusted_keys_never_come_from_the_working_directory(project, tmp_path):
    project.measure()
    policy = project.policy().rename(tmp_path / "policy.toml")
    assert project.call(verify, [project.out], policy).code == 2
    (project.folder / "ci.key.pub").rename(tmp_path / "ci.key.pub")
    assert project.call(verify, [project.out], policy).code == 0
