"""Keys as PEM text, and the ids that are derived from their bytes."""

import base64
import hashlib
from dataclasses import dataclass
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from securesystemslib.exceptions import UnverifiedSignatureError
from securesystemslib.signer import CryptoSigner, Key, Signature, Signer, SSlibKey

from epgate.receipts.errors import BadKey

_UNREADABLE = (ValueError, TypeError, UnsupportedAlgorithm)


@dataclass(frozen=True)
class PublicKey:
    id: str  # the OpenSSH fingerprint, which cosign also uses
    schemes: tuple[SSlibKey, ...]  # the one that we sign with comes first

    def signed(self, message: bytes, signature: bytes) -> bool:
        for key in self.schemes:
            try:
                key.verify_signature(Signature(self.id, signature.hex()), message)
            except UnverifiedSignatureError:
                continue
            return True
        return False


def generate() -> tuple[bytes, bytes]:
    """A new Ed25519 pair: the private and the public PEM."""
    key = ed25519.Ed25519PrivateKey.generate()
    return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()), _pem(key.public_key())


def read_public(text: bytes) -> PublicKey:
    if b"PRIVATE KEY" in text:
        raise BadKey("this is a private key; give the .pub file")
    text = text.removeprefix(b"\xef\xbb\xbf").strip()
    try:
        key = pem.load_ssh_public_key(text) if text.startswith((b"ssh-", b"ecdsa-")) else pem.load_pem_public_key(text)
    except _UNREADABLE:
        raise BadKey("this is not a public key in PEM form") from None
    return _public(key)


def read_private(text: bytes) -> Signer:
    if b"PUBLIC KEY" in text and b"PRIVATE KEY" not in text:
        raise BadKey("this is a public key; give the private one")
    load = pem.load_ssh_private_key if b"OPENSSH PRIVATE" in text else pem.load_pem_private_key
    try:
        key: Any = load(text.removeprefix(b"\xef\xbb\xbf"), None)
    except _UNREADABLE:
        raise BadKey("this is not an unencrypted private key in PEM form") from None
    return CryptoSigner(key, _public(key.public_key()).schemes[0])


def public_pem(key: Key) -> bytes:
    """The PEM form of a signer's public key."""
    value: str = key.keyval["public"]
    if key.keytype == "ed25519":
        return _pem(ed25519.Ed25519PublicKey.from_public_bytes(bytes.fromhex(value)))
    return value.encode()


def _pem(key: PublicKeyTypes) -> bytes:
    return key.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)


def _public(key: object) -> PublicKey:
    schemes: tuple[str | None, ...]
    if isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048:
        schemes = ("rsa-pkcs1v15-sha256", "rsassa-pss-sha256")  # cosign reads only the first
    elif isinstance(key, ed25519.Ed25519PublicKey) or (
        isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in ("secp256r1", "secp384r1")
    ):
        schemes = (None,)
    else:
        raise BadKey("the key must be Ed25519, ECDSA P-256 or P-384, or RSA of 2048 bits or more")
    blob = base64.b64decode(key.public_bytes(pem.Encoding.OpenSSH, pem.PublicFormat.OpenSSH).split()[1])
    name = "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")
    return PublicKey(name, tuple(SSlibKey.from_crypto(key, name, scheme) for scheme in schemes))
