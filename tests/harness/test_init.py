"""What `init` writes."""

import json
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from epgate.harness.admission.policy_file import read_policy
from epgate.harness.cli import main
from epgate.harness.commands.init import KINDS, declared_in
from epgate.harness.provenance.spec import parse
from epgate.harness.ranks.conformance import declaration_of
from epgate.harness.run.signing import open_signer
from epgate.receipts import keys


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EPGATE_KEY", raising=False)

    def init(*words):
        with pytest.raises(SystemExit) as ended:
            main(["init", *words])
        return ended.value.code, "".join(capsys.readouterr())

    return init


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def trusts_the_key_that_run_takes(policy):
    (trusted,) = policy.trusted.values()
    return trusted.id == keys.read_public(keys.public_pem(open_signer(None).signer.public_key)).id


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_a_subject_that_follows_its_protocol_and_a_policy_that_pins_it(init, kind):
    assert init(kind)[0] == 0
    policy = read_policy(Path("policy.toml"))
    (rule,) = policy.policy.require
    (requirement,) = policy.requirements(rule)
    source = Path(parse(rule.subject).file).read_text()
    exec(source, names := {"__name__": __name__})
    declared = declaration_of(names[rule.subject.partition(":")[2]], {})
    assert declared == declared_in(source)[1]
    assert (rule.kind, rule.reduction) == (kind, declared.reduction)
    assert (requirement.shape, requirement.tokens) == ((128, 64, 8, 32), 24)
    assert trusts_the_key_that_run_takes(policy)


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_git_takes_the_public_key_and_not_the_private_one(init):
    init()
    subprocess.run(["git", "init", "-q"], check=True)
    listed = subprocess.run(["git", "ls-files", "-o", "--exclude-standard"], capture_output=True, text=True, check=True)
    (public,) = map(str, Path("keys").iterdir())
    assert listed.stdout.split() == [public, "my_transport.py", "policy.toml", "toy-model.json"]
    assert "PRIVATE" not in Path(public).read_text()
    assert stat.S_IMODE(Path(".epgate/local.key").stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["policy.toml", "my_block.py", "toy-model.json"])
def test_it_overwrites_nothing_and_then_writes_nothing(init, name):
    Path(name).write_text("mine")
    code, text = init("block")
    assert (code, name in text, files()) == (2, True, {Path(name): b"mine"})


def test_a_second_subject_shares_the_key_and_may_have_its_policy_elsewhere(init):
    init("block")
    first = files()
    assert init("router")[0] == 2 and files() == first
    Path('a "model".json').write_text(json.dumps(json.loads(Path("toy-model.json").read_text()) | {"num_experts": 16}))
    assert init("layer", "--policy", ".ci/p.toml", "--model", 'a "model".json', "--tokens", "9", "--world", "4")[0] == 0
    assert files().items() >= first.items()
    policy = read_policy(Path(".ci/p.toml"))
    (rule,) = policy.policy.require
    assert (policy.requirements(rule)[0].shape[1], rule.tokens, rule.world) == (16, (9,), (4,))
    assert Path(policy.subject(rule).file).samefile("my_layer.py") and trusts_the_key_that_run_takes(policy)


def test_a_key_in_the_environment_is_trusted_and_never_written(init, monkeypatch):
    monkeypatch.setenv("EPGATE_KEY", keys.generate()[0].decode())
    init()
    assert trusts_the_key_that_run_takes(read_policy(Path("policy.toml")))
    assert not any(b"PRIVATE" in data for data in files().values())


def test_it_says_when_the_subject_does_not_compute_the_models_form(init):
    assert "swiglu-oai" in init("experts", "--model", "gpt-oss")[1]


@pytest.mark.parametrize(
    "words", ["blok", "--model nothing", "--tokens 0", "--world 3", "--device tpu", "--policy my_transport.py"]
)
def test_bad_usage_writes_nothing(init, words):
    assert (init(*words.split())[0], files()) == (2, {})
