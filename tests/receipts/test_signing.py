"""Keys, and what goes into a signed file."""

import base64
import getpass
import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from securesystemslib.signer import SIGNER_FOR_URI_SCHEME

from epgate.harness.commands.keygen import keygen
from epgate.harness.errors import UsageError
from epgate.harness.provenance.privacy import scrub
from epgate.harness.run.signing import open_signer, scrubbed_environment
from epgate.receipts import keys


def test_keygen_writes_a_private_file_and_never_overwrites(project):
    key = project.folder / "keys" / "new"
    assert project.call(keygen, key).code == 0
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    project.measure(signing=open_signer(key))
    assert project.verify(trust='"keys/new.pub"').code == 0
    before = key.read_bytes()
    assert (project.call(keygen, key).code, key.read_bytes()) == (2, before)
    key.unlink()
    assert (project.call(keygen, key).code, key.exists()) == (2, False)


def test_runs_that_start_together_share_one_ignored_local_key(project):
    with ThreadPoolExecutor(8) as pool:
        signings = list(pool.map(open_signer, [None] * 8))
    assert len({project.measure(signing=signing) for signing in signings}) == 8
    assert project.verify(trust='".epgate/local.key.pub"').code == 0
    assert sum("made" in signing.notice for signing in signings) == 1
    assert (project.folder / ".epgate/.gitignore").read_text() == "*\n"
    assert stat.S_IMODE((project.folder / ".epgate/local.key").stat().st_mode) == 0o600


@pytest.mark.parametrize("form", [lambda text: text, lambda text: text.replace("\n", "\\n"), lambda _: "ci.key"])
def test_a_key_in_the_environment_signs_and_is_not_passed_on(project, monkeypatch, form):
    value = form((project.folder / "ci.key").read_text())
    for name in ("EPGATE_KEY", "ANOTHER_NAME", "VAULT_TOKEN", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    signing = open_signer(None)
    project.measure(signing=signing)
    assert (project.verify().code, signing.notice) == (0, None)
    assert value not in signing.child_environment().values()
    assert signing.child_environment()["NCCL_DEBUG"] == "INFO"
    assert "EPGATE_KEY" not in scrubbed_environment()


@pytest.mark.parametrize("value", ["", "bm90IGEga2V5", "-----BEGIN PRIVATE KEY-----\nbm90IGEga2V5"])
def test_a_bad_key_in_the_environment_is_neither_passed_over_nor_printed(project, monkeypatch, value):
    monkeypatch.setenv("EPGATE_KEY", value)
    with pytest.raises(UsageError, match="EPGATE_KEY") as refused:
        open_signer(None)
    assert "bm90" not in str(refused.value)


@pytest.mark.parametrize(
    ("key", "message"),
    [("gone", "cannot be read"), ("ci.key.pub", "public key"), ("mine.py", "not an unenc"), ("kms:x", "neither")],
)
def test_a_bad_key_is_bad_usage(project, key, message):
    with pytest.raises(UsageError, match=message):
        open_signer(key)


def test_signer_uris(project, monkeypatch):
    class Service:
        @staticmethod
        def from_priv_key_uri(uri, public_key, secrets_handler):
            if uri.endswith("down"):
                raise ConnectionError("no answer")
            signer = keys.read_private((project.folder / uri.partition(":")[2]).read_bytes())
            return type("Remote", (), {"sign": signer.sign, "public_key": public_key})

        @staticmethod
        def import_(name):
            return f"awskms:{name}", keys.read_public((project.folder / f"{name}.pub").read_bytes()).schemes[0]

    for scheme in ("hv", "awskms"):
        monkeypatch.setitem(SIGNER_FOR_URI_SCHEME, scheme, Service)
    project.measure(1, signing=open_signer("file2:ci.key"))
    project.measure(2, signing=open_signer("awskms:ci.key"))
    with pytest.raises(UsageError, match="EPGATE_PUBLIC_KEY"):
        open_signer("hv:ci.key")
    monkeypatch.setenv("EPGATE_PUBLIC_KEY", "ci.key.pub")
    project.measure(4, signing=open_signer("hv:ci.key"))
    assert project.verify("world = [1, 2, 4]").code == 0
    project.key("other")
    for uri, message in (("hv:down", "no answer"), ("hv:other.key", "do not verify")):
        with pytest.raises(UsageError, match=message):
            open_signer(uri)


def test_a_receipt_holds_no_path_name_or_secret_and_its_options_still_match(project, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    monkeypatch.setenv("HF_TOKEN", "sesame-opens")
    reason = f'File "{project.folder}/mine.py", line 3: alice sent sesame-opens to /srv/data/x.bin \udc80'
    options = {"library": "/opt/lib/k.so", "chunk": 4}
    path = project.measure(change={"delivery": {"notes": ["in /srv/cache/k.cu"]}}, subject={"options": options})
    receipt = project.receipt()
    failed = receipt.results[0].model_copy(update={"verdict": "failed", "reason": reason})
    other = project.save(receipt.model_copy(update={"results": (failed,)}), project.folder / "other")
    text = "".join(base64.b64decode(json.loads(file.read_bytes())["payload"]).decode() for file in (path, other))
    assert [word for word in ("alice", "sesame", str(project.folder), "/srv", "/opt") if word in text] == []
    assert 'File \\"mine.py\\", line 3' in text
    assert project.verify('world = 8\noptions = { library = "/opt/lib/k.so", chunk = 4 }').code == 0
    assert project.verify('world = 8\noptions = { library = "/opt/old/k.so", chunk = 4 }').code == 3


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ('File "/v/lib/python3.12/site-packages/torch/x.py", line 1', 'File "torch/x.py", line 1'),
        ('File "/srv/my work/a b.py", line 1', 'File "a b.py", line 1'),
        ("at /srv/x/k.cu:12, path=/a/b -I/opt/inc", "at k.cu:12, path=b -Iinc"),
        ("https://bob:hunter2@example.com/a/b", "https://<secret>@example.com/a/b"),
        ("3/4 of x / y in src/k/a.py, ../b/c.py, [1]/2/3", "3/4 of x / y in src/k/a.py, ../b/c.py, [1]/2/3"),
    ],
)
def test_scrubbing_leaves_text_readable(text, clean):
    assert scrub(text) == clean == scrub(clean)
