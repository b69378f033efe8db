"""A receipt on disk: a DSSE envelope round an in-toto statement."""

import base64
import contextlib
import functools
import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic import ValidationError
from pydantic_core import from_json, to_json
from securesystemslib.dsse import Envelope
from securesystemslib.signer import Signature, Signer

from epgate.receipts import format1, keys
from epgate.receipts.errors import Rejected
from epgate.receipts.schema import FORMAT, Code, Receipt

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
# The type names the major version. Formats that only add fields keep it, and so do the commands that check it.
PREDICATE_TYPE = "urn:epgate:receipt:v1"
MAX_BYTES = 8 << 20
MAX_DEPTH = 32

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")


@dataclass(frozen=True)
class Opened:
    receipt: Receipt
    signer: str | None  # the trusted key that signed it; None where signatures were not checked


def seal(receipt: Receipt, signer: Signer) -> bytes:
    if receipt.format != FORMAT:
        raise ValueError(f"A receipt of format {receipt.format} is read, but never signed again.")
    statement = {
        "_type": STATEMENT_TYPE,
        "subject": _artifacts(receipt),
        "predicateType": PREDICATE_TYPE,
        "predicate": receipt.model_dump(mode="json"),
    }
    envelope = Envelope(json.dumps(statement, allow_nan=False, separators=(",", ":")).encode(), PAYLOAD_TYPE, {})
    name = keys.read_public(keys.public_pem(signer.public_key)).id
    envelope.signatures[name] = Signature(name, signer.sign(envelope.pae()).signature)
    return json.dumps(envelope.to_dict(), indent=2).encode() + b"\n"


def open_trusted(data: bytes, trusted: Collection[keys.PublicKey]) -> Opened:
    """Check the signature, then read the very bytes that it covers. Raises `Rejected`."""
    payload, hint, signature = _unwrap(data)
    message = Envelope(payload, PAYLOAD_TYPE, {}).pae()
    # The keyid is not signed, so it only orders the search.
    for key in sorted(trusted, key=lambda key: key.id != hint):
        if key.signed(message, signature):
            return Opened(_receipt(payload), key.id)
    if any(key.id == hint for key in trusted):
        raise Rejected("its signature does not match its contents: it was altered or forged")
    raise Rejected(f"it is not signed by a trusted key (it names {hint[:60] or 'no key'})")


def open_unchecked(data: bytes) -> Opened:
    """Read a receipt for display, whoever signed it. Raises `Rejected`."""
    return Opened(_receipt(_unwrap(data)[0]), None)


def _artifacts(receipt: Receipt) -> list[dict[str, Any]]:
    return [{"name": file.path, "digest": {"sha256": file.sha256}} for file in receipt.subject.code.files]


def _unwrap(data: bytes) -> tuple[bytes, str, bytes]:
    if len(data) > MAX_BYTES:
        raise Rejected(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    envelope = _parse(data.removeprefix(b"\xef\xbb\xbf"), "it")
    if not {"payload", "payloadType", "signatures"} <= envelope.keys():
        raise Rejected("it is not a DSSE envelope")
    if envelope["payloadType"] != PAYLOAD_TYPE:
        raise Rejected(f"its payload type is not {PAYLOAD_TYPE}")
    signatures = envelope["signatures"]
    if not isinstance(signatures, list) or len(signatures) != 1 or not isinstance(signatures[0], dict):
        raise Rejected("it does not hold exactly one signature")
    hint = signatures[0].get("keyid")
    return _decode(envelope["payload"]), hint if isinstance(hint, str) else "", _decode(signatures[0].get("sig"))


def _decode(text: object) -> bytes:
    """DSSE allows both base64 alphabets."""
    if not isinstance(text, str):
        raise Rejected("its payload or signature is not text")
    standard = text.replace("-", "+").replace("_", "/") + "=" * (-len(text) % 4)
    try:
        data = base64.b64decode(standard, validate=True)
    except ValueError:
        raise Rejected("its payload or signature is not base64") from None
    # The last character has spare bits, which a decoder ignores.
    if base64.b64encode(data[-(len(data) % 3 or 3) :]).decode() != standard[-4:]:
        raise Rejected("its payload or signature is not canonical base64")
    return data


def _receipt(payload: bytes) -> Receipt:
    statement = _parse(payload, "its payload")
    if statement.get("_type") != STATEMENT_TYPE:
        raise Rejected("its payload is not an in-toto statement of version 1")
    kind, predicate = statement.get("predicateType"), statement.get("predicate")
    if not isinstance(kind, str) or not kind.startswith(PREDICATE_TYPE[:-1]) or not isinstance(predicate, dict):
        raise Rejected(f"its predicate type is not {PREDICATE_TYPE}")
    version = predicate.get("format") if kind == PREDICATE_TYPE else kind.removeprefix(PREDICATE_TYPE[:-1])
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise Rejected(f"its format version, {str(version)[:20]}, is unknown; this epgate reads formats 1 to {FORMAT}")
    with contextlib.suppress(KeyError, TypeError, ValueError):  # the whole is validated next, and says what is wrong
        predicate["subject"]["code"] = _code(to_json(predicate["subject"]["code"]))
    try:
        receipt = Receipt.model_validate(predicate)
    except ValidationError as error:
        first = error.errors()[0]
        raise Rejected(f"it breaks the schema at {'.'.join(map(str, first['loc']))[:100]}: {first['msg']}") from None
    if not receipt.subject.code.files or statement.get("subject") != _artifacts(receipt):
        raise Rejected("its statement's subject is not the code that the receipt describes")
    return format1.migrate(receipt) if version == 1 else receipt


@functools.lru_cache(maxsize=1024)
def _code(text: bytes) -> Code:
    """Most receipts in a folder bind the same code. They share one copy, which is then compared once."""
    return Code.model_validate_json(text)


def _parse(data: bytes, what: str) -> dict[str, Any]:
    """JSON that every reader takes the same way: UTF-8, no repeated key, no NaN, not deep."""
    if _too_deep(data):
        raise Rejected(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        value = _load(data)
    except (ValueError, RecursionError) as error:
        raise Rejected(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Rejected(f"{what} is not a JSON object")
    return value


def _load(data: bytes) -> Any:
    # The fast reader does not notice a repeated key, but text that it writes back byte for byte has none.
    with contextlib.suppress(ValueError):
        if to_json(value := from_json(data, allow_inf_nan=False)) == data:
            return value
    return json.loads(data.decode(), object_pairs_hook=_unique, parse_constant=_refuse, parse_float=_finite)


def _too_deep(data: bytes) -> bool:
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(data.translate(_AS_SQUARE, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')[::2])
    for _ in range(MAX_DEPTH):  # each pass takes off the innermost level
        if b"[]" not in brackets:
            return brackets.count(b"[") > MAX_DEPTH
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) != len(pairs):
        raise ValueError("a key is repeated")
    return value


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:20]} is not a finite number")


def _finite(text: str) -> float:
    return float(text) if math.isfinite(float(text)) else _refuse(text)
