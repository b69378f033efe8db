"""Forged, damaged and merely odd files."""

import base64
import json
import os
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from securesystemslib.dsse import Envelope

from epgate.harness.admission.policy_file import read_policy
from epgate.harness.run.signing import open_signer
from epgate.receipts import envelope, keys
from epgate.receipts.errors import Rejected

quick = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])


def payload_of(path):
    return base64.b64decode(json.loads(path.read_bytes())["payload"]).decode()


def sign(project, path, text, payload_type=envelope.PAYLOAD_TYPE):
    """With the trusted key, so that only our own checks stand in the way."""
    signed = Envelope(text.encode(), payload_type, {})
    signed.sign(project.signing.signer)
    path.write_text(json.dumps(signed.to_dict()))


def rewrap(path, edit):
    wrapper = json.loads(path.read_bytes())
    path.write_text(json.dumps(wrapper | edit(wrapper)))


def trusted(project):
    return [keys.read_public((project.folder / "ci.key.pub").read_bytes())]


def test_an_edited_payload_is_forged(project):
    path = project.measure(change={"delivery": {"verdict": "failed"}})
    forged = base64.b64encode(payload_of(path).replace('"failed"', '"passed"').encode()).decode()
    rewrap(path, lambda _: {"payload": forged})
    said = project.verify()
    assert (said.code, "altered or forged" in said.text) == (1, True)


def test_an_untrusted_receipt_denies_even_beside_enough_good_ones(project):
    project.measure()
    path = project.measure(signing=project.key("stranger"))
    assert project.verify().code == 1
    rewrap(path, lambda old: {"signatures": [old["signatures"][0] | {"keyid": trusted(project)[0].id}]})
    assert project.verify().code == 1


def test_an_authentic_failure_is_not_admitted(project):
    path = project.measure(change={"delivery": {"verdict": "failed"}})
    assert envelope.open_trusted(path.read_bytes(), trusted(project)).signer == trusted(project)[0].id
    assert project.verify().code == 1


@pytest.mark.parametrize(
    "signatures",
    [
        lambda one: [],
        lambda one: [one, one],
        lambda one: [one, one | {"keyid": "another"}],
        lambda one: [{"keyid": one["keyid"]}],
        lambda one: [one | {"sig": ""}],
        lambda one: [one | {"sig": "é!"}],
        lambda one: [None],
        lambda one: one,
    ],
)
def test_a_receipt_has_exactly_one_signature(project, signatures):
    rewrap(project.measure(), lambda old: {"signatures": signatures(old["signatures"][0])})
    assert project.verify().code == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"verdict":"passed"', '"verdict":"failed","verdict":"passed"', "repeated"),
        ('"elements":9', '"elements":NaN', "finite"),
        ('"options":{}', '"options":{"a":1e999}', "finite"),
        ('"options":{}', '"options":{"a":' + "[" * 40 + "]" * 40 + "}", "limit of 32"),
        ("urn:epgate:receipt:v1", "https://in-toto.io/attestation/test-result/v0.1", "predicate type"),
        ("urn:epgate:receipt:v1", "urn:epgate:receipt:v2", "format version"),
        ('"format":2', '"format":3', "format version"),
        ('"format":2', '"format":0', "format version"),
        ('"format":2', '"format":true', "format version"),
        ('"format":2,', "", "format version"),
        ("Statement/v1", "Statement/v0.1", "in-toto statement"),
        ('"digest":{"sha256"', '"digest":{"gitCommit"', "statement's subject"),
        ('"digest":{"sha256":"', '"digest":{"sha256":"0', "statement's subject"),
        ('"complete":true,', "", "schema"),
        ('"complete":true', '"complete":true,"waived":true', "schema"),
        ('"path":"helper.py"', '"path":"/helper.py"', "schema"),
    ],
    ids=lambda value: value[:24],
)
def test_a_good_signature_does_not_excuse_a_bad_statement(project, old, new, message):
    path = project.measure()
    text = payload_of(path)
    sign(project, path, text)
    assert project.verify().code == 0
    sign(project, path, text.replace(old, new, 1))
    said = project.verify()
    assert (said.code, message in said.text) == (1, True)


def test_another_payload_type_is_refused(project):
    path = project.measure()
    sign(project, path, payload_of(path), "application/json")
    assert project.verify().code == 1


def test_a_repeated_key_in_the_envelope_is_refused(project):
    path = project.measure()
    path.write_text(path.read_text().replace("{", '{"payload": "",', 1))
    assert project.verify().code == 1


def test_one_key_listed_twice_is_one_key(project):
    (project.folder / "again.pub").write_bytes((project.folder / "ci.key.pub").read_bytes().replace(b"\n", b"\r\n"))
    assert len(read_policy(project.policy(trust='"ci.key.pub", "again.pub"')).trusted) == 1


def test_no_key_trusts_nothing_and_there_is_no_threshold_to_lower(project):
    with pytest.raises(Rejected, match="not signed by a trusted key"):
        envelope.open_trusted(project.measure().read_bytes(), [])
    assert project.verify(top="threshold = 0").code == 2


def test_what_dsse_allows_is_read_and_unsigned_fields_are_never_shown(project):
    def edit(old):
        url_safe = base64.urlsafe_b64encode(base64.b64decode(old["signatures"][0]["sig"])).decode().rstrip("=")
        return {"signatures": [{"sig": url_safe}], "summary": "TRUST ME"}

    path = project.measure()
    assert json.loads(path.read_bytes())["signatures"][0]["keyid"].startswith("SHA256:")
    rewrap(path, edit)
    for _ in range(2):  # reading leaves nothing changed
        said = project.verify(as_json=True)
        assert (said.code, "TRUST ME" in said.text) == (0, False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: (path.touch(), os.truncate(path, 1 << 34)), "limit of 8 MiB"),
        (lambda path: path.write_text("[" * 1_000_000), "limit of 32"),
        (lambda path: path.write_text('{"a":' * 33 + "1" + "}" * 33), "limit of 32"),
        (lambda path: path.write_text('{"a":' * 32 + '"[[\\"[["' + "}" * 32), "not a DSSE envelope"),
        (lambda path: path.write_bytes(b"\xff\xfe"), "not valid JSON"),
        (lambda path: path.touch(), "not valid JSON"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("gone"), "cannot be read"),
    ],
)
def test_a_damaged_file_is_named_and_denies(project, make, message):
    project.measure()
    (project.out / "case.safetensors").write_bytes(b"not a receipt, and not named as one")
    (project.out / "loop").symlink_to(project.out)
    assert project.verify().code == 0
    make(project.out / "odd.json")
    said = project.verify()
    (project.out / "odd.json").unlink()
    assert (said.code, "odd.json" in said.text, message in said.text) == (1, True, True)


def test_no_change_to_signed_bytes_is_accepted(project):
    wrapper = json.loads(project.measure(only=lambda mode: mode.gate.name == "arithmetic").read_bytes())
    keyring = trusted(project)

    @settings(quick, max_examples=200)
    @given(st.sampled_from(["payload", "sig"]), st.integers(0, 9999), st.integers(0, 2), st.binary(max_size=2))
    def attempt(part, at, cut, put):
        holder = wrapper if part == "payload" else wrapper["signatures"][0]
        original = base64.b64decode(holder[part])
        at %= len(original) + 1
        if (edited := original[:at] + put + original[at + cut :]) != original:
            text = json.dumps(wrapper).replace(holder[part], base64.b64encode(edited).decode())
            with pytest.raises(Rejected):
                envelope.open_trusted(text.encode(), keyring)

    attempt()


def test_no_change_to_the_file_alters_what_is_read(project):
    data = project.measure(only=lambda mode: mode.gate.name == "arithmetic").read_bytes()
    keyring = trusted(project)
    receipt = envelope.open_trusted(data, keyring).receipt
    accepted = []
    for at in range(len(data)):
        try:
            opened = envelope.open_trusted(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], keyring)
        except Rejected:
            continue
        assert opened.receipt == receipt
        accepted.append(at)
    hint = data.index(b'"keyid"')
    assert all(hint <= at < hint + 61 for at in accepted)


def test_untrusted_files_never_turn_a_denial_into_an_admission(project):
    project.measure(8)
    stranger = project.key("stranger")
    wanted = envelope.seal(project.receipt(16), stranger.signer)
    posing = wanted.replace(stranger.signer.public_key.keyid.encode(), trusted(project)[0].id.encode())
    values = st.recursive(st.none() | st.text(max_size=4) | st.integers(), st.lists, max_leaves=4)
    wrappers = st.fixed_dictionaries(dict.fromkeys(["payload", "payloadType", "signatures"], values))
    files = st.sampled_from([wanted, posing]) | st.binary() | wrappers.map(lambda value: json.dumps(value).encode())

    @settings(quick, max_examples=15)
    @given(st.lists(files, min_size=1, max_size=3))
    def attempt(contents):
        for number, content in enumerate(contents):
            (project.out / f"added-{number}.json").write_bytes(content)
        assert project.verify("world = [8, 16]").code == 1

    assert project.verify("world = [8, 16]").code == 3
    attempt()


KEYS = {
    "ed25519": ed25519.Ed25519PrivateKey.generate,
    "p-256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "rsa": lambda: rsa.generate_private_key(65537, 2048),
}


@pytest.fixture(params=KEYS)
def foreign(project, request):
    """A receipt signed with a key that another program made."""
    key = KEYS[request.param]()
    (project.folder / "k").write_bytes(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    (project.folder / "k.pub").write_bytes(public)
    return project.measure(signing=open_signer("k"))


def test_keys_from_other_programs_work(project, foreign):
    assert project.verify(trust='"ci.key.pub", "k.pub"').code == 0


@pytest.mark.skipif(shutil.which("cosign") is None, reason="cosign is not installed")
def test_cosign_verifies_a_receipt_offline(project, foreign):
    def cosign(key, artifact):
        command = ["cosign", "verify-blob-attestation", "--key", key, "--signature", foreign, "--insecure-ignore-tlog"]
        done = subprocess.run([*command, "--type", envelope.PREDICATE_TYPE, artifact], capture_output=True, timeout=60)
        return done.returncode == 0

    assert cosign("k.pub", "mine.py")
    assert not cosign("ci.key.pub", "mine.py")
    assert not cosign("k.pub", "k.pub")
