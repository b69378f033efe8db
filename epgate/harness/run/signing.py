"""Finds the signing key, keeps it from the ranks, and writes receipts."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC
from pathlib import Path
from urllib.parse import urlparse

from securesystemslib.signer import SIGNER_FOR_URI_SCHEME, Key, Signer

from epgate.harness.errors import UsageError
from epgate.harness.provenance.privacy import scrub
from epgate.receipts import envelope, keys
from epgate.receipts.errors import BadKey
from epgate.receipts.options import conceal
from epgate.receipts.schema import Receipt

KEY_VARIABLE = "EPGATE_KEY"
FROM_VARIABLE = f"env:{KEY_VARIABLE}"  # as --key: that variable, and never the local key in its place
PUBLIC_KEY_VARIABLE = "EPGATE_PUBLIC_KEY"
LOCAL_KEY = Path(".epgate", "local.key")

_CREDENTIALS = re.compile(
    r"EPGATE_KEY|CRYPTO_SIGNER_\w+|VAULT_\w+|AZURE_\w+|GOOGLE_(APPLICATION_|GHA_)?CRED\w+|CLOUDSDK_AUTH_\w+|COSIGN_\w+"
    r"|AWS_(ACCESS_KEY_ID|SECRET_\w+|\w*TOKEN\w*|\w*CREDENTIALS\w*|ROLE_ARN|PROFILE)|ACTIONS_ID_TOKEN_\w+|PYKCS11LIB"
)
_MAX_KEY_BYTES = 1 << 16
_MAX_REASON = 8000


def scrubbed_environment() -> dict[str, str]:
    """This process's environment, less the key and all that a signer could log in with."""
    return {
        name: value
        for name, value in os.environ.items()
        if not _CREDENTIALS.fullmatch(name) and "PRIVATE KEY-----" not in value
    }


@dataclass(frozen=True)
class Signing:
    signer: Signer
    notice: str | None = None  # for the user, where they chose no key
    source: str | None = None  # the key's file or URI

    @property
    def public_key(self) -> keys.PublicKey:
        return keys.read_public(keys.public_pem(self.signer.public_key))

    def child_environment(self) -> dict[str, str]:
        """The environment for any process that loads a subject."""
        return {name: value for name, value in scrubbed_environment().items() if value != self.source}

    def overwrite(self, receipt: Receipt, path: Path) -> None:
        """Sign the receipt into this file. A reader sees the old one or the new, even after a loss of power."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with _draft(path, envelope.seal(_private(receipt), self.signer), 0o644) as draft:
            draft.replace(path)
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def receipt_path(receipt: Receipt, out_dir: Path) -> Path:
    """A new name for it."""
    setting = receipt.setting
    subject = re.sub(r"[^A-Za-z0-9_]+", "-", receipt.subject.name.rpartition("/")[2].replace(".py:", "-"))
    stem = f"{subject.strip('-')[:80]}-{setting.device}-w{setting.world}"
    return out_dir / f"{stem}-{receipt.created.astimezone(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}.json"


def open_signer(key: str | Path | None) -> Signing:
    """The signer for a key file or URI, or else for EPGATE_KEY, which may also hold a PEM, or else a local key."""
    if key is None and KEY_VARIABLE not in os.environ:
        return _local()
    key = None if key == FROM_VARIABLE else key
    text = os.environ.get(KEY_VARIABLE, "") if key is None else str(key)
    # An error never quotes the variable: a mangled key is still a secret.
    label = KEY_VARIABLE if key is None else "--key" if "-----" in text else f"--key {text}"
    try:
        if not text.strip():
            raise BadKey("it is empty")
        if "-----BEGIN" in text:
            if key is not None:
                raise BadKey(f"every process can read a command line; put the key in a file or in {KEY_VARIABLE}")
            return Signing(keys.read_private(text.replace("\\n", "\n").encode()))
        if re.match(r"[a-z][a-z0-9+.-]+:", text) and not os.path.exists(text):
            return Signing(_from_uri(text), source=text)
        return Signing(keys.read_private(read_key(text)), source=text)
    except BadKey as error:
        raise UsageError(f"Cannot sign with {label}: {error}.") from None


def read_key(path: str | Path) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(_MAX_KEY_BYTES)
    except OSError as error:
        raise BadKey(f"the file cannot be read ({error.strerror})") from None


def create(path: Path, data: bytes, mode: int) -> bool:
    """Make a whole file appear at once. False, with nothing changed, if the name is taken."""
    with _draft(path, data, mode) as draft:
        try:
            os.link(draft, path)
        except FileExistsError:
            return False
        except OSError:  # a file system without hard links
            if os.path.lexists(path):
                return False
            os.rename(draft, path)
        return True


@contextlib.contextmanager
def _draft(path: Path, data: bytes, mode: int) -> Iterator[Path]:
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _local() -> Signing:
    public = Path(f"{LOCAL_KEY}.pub")
    try:
        LOCAL_KEY.parent.mkdir(exist_ok=True)
        create(LOCAL_KEY.parent / ".gitignore", b"*\n", 0o644)
        made = not LOCAL_KEY.exists() and create(LOCAL_KEY, keys.generate()[0], 0o600)
        # Read it back: of several runs that start together, only one's key is kept.
        signer = keys.read_private(read_key(LOCAL_KEY))
        if made:
            public.unlink(missing_ok=True)
        create(public, keys.public_pem(signer.public_key), 0o644)
    except (OSError, BadKey) as error:
        raise UsageError(f"Cannot use the local key {LOCAL_KEY}: {error}. Give --key FILE.") from None
    verb = "made a local, git-ignored key," if made else "signing with the local, git-ignored key"
    return Signing(signer, f"No --key given: {verb} {LOCAL_KEY}. A policy trusts it as {public}.")


def _from_uri(uri: str) -> Signer:
    parts = urlparse(uri)
    if parts.scheme == "file2":
        return keys.read_private(read_key(os.path.join(os.environ.get("CRYPTO_SIGNER_PATH_PREFIX", ""), parts.path)))
    if parts.scheme not in SIGNER_FOR_URI_SCHEME:
        raise BadKey(f"it is neither a file nor a signer URI ({', '.join(sorted(SIGNER_FOR_URI_SCHEME))})")
    try:
        signer = Signer.from_priv_key_uri(uri, _public_key(uri), _secret)
        # Find out now, not after the measurement, that the signer does not work.
        probe = b"epgate signer probe"
        signature = bytes.fromhex(signer.sign(probe).signature)
    except BadKey:
        raise
    except Exception as error:  # each service's client has errors of its own
        raise BadKey(scrub(f"{type(error).__name__}: {error}")) from None
    if not keys.read_public(keys.public_pem(signer.public_key)).signed(probe, signature):
        raise BadKey("its signatures do not verify with its public key")
    return signer


def _public_key(uri: str) -> Key:
    """A signer needs its public key. Ask the service for it, unless a file is named."""
    if path := os.environ.get(PUBLIC_KEY_VARIABLE):
        return keys.read_public(read_key(path)).schemes[0]
    parts = urlparse(uri)
    if parts.scheme not in ("awskms", "gcpkms"):
        raise BadKey(f"set {PUBLIC_KEY_VARIABLE} to the file that holds its public key")
    key: Key = SIGNER_FOR_URI_SCHEME[parts.scheme].import_(parts.path)[1]  # type: ignore[attr-defined]
    return key


def _secret(name: str) -> str:
    if (value := os.environ.get("CRYPTO_SIGNER_SECRET")) is None:
        raise BadKey(f"set CRYPTO_SIGNER_SECRET to its {name}")
    return value


def _private(receipt: Receipt) -> Receipt:
    """The receipt with paths, users' names and secrets removed from its free text."""

    def clean(text: str | None) -> str | None:
        if text and len(text) > _MAX_REASON:
            text = f"{text[: _MAX_REASON // 2]} [...] {text[-_MAX_REASON // 2 :]}"
        return text and scrub(text)

    results = tuple(
        result.model_copy(
            update={
                "reason": clean(result.reason),
                "rerun": clean(result.rerun),
                "notes": tuple(map(clean, result.notes)),
            }
        )
        for result in receipt.results
    )
    options = {
        name: value if scrub(text := json.dumps(value)) == text else conceal(value)
        for name, value in receipt.subject.options.items()
    }
    return receipt.model_copy(
        update={
            "results": results,
            "subject": receipt.subject.model_copy(update={"options": options}),
            "setting": receipt.setting.model_copy(update={"model": clean(receipt.setting.model)}),
        }
    )
