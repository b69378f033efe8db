"""Keeps a receipt that the policy would not trust, and that would deny its whole folder, from being written."""

import os
import shlex
from collections.abc import Iterator

from epgate.harness.admission.policy_file import PolicyFile
from epgate.harness.errors import UsageError
from epgate.harness.run.request import from_here
from epgate.harness.run.signing import FROM_VARIABLE, KEY_VARIABLE, LOCAL_KEY, Signing, open_signer


def trusted_signer(policy: PolicyFile, key: str | None) -> Signing:
    """The signer that `run` would take. Raises `UsageError` unless the policy trusts it."""
    local = key is None and KEY_VARIABLE not in os.environ
    if local and not LOCAL_KEY.exists():
        problem = f"No --key is given, and {policy.path} would not trust a new local key"
    elif _is_trusted(policy, signing := open_signer(key)):
        return signing
    else:
        name = f"the local key {LOCAL_KEY}" if local else f"the key {key}" if key else f"the key in {KEY_VARIABLE}"
        problem = f"{policy.path} does not trust {name}"
    if found := key_at_hand(policy):
        advice = f"Give --key {shlex.quote(found)}"
    else:
        advice = f"Give --key or {KEY_VARIABLE} the private half of {' or '.join(policy.policy.trust)}"
    raise UsageError(f"{problem}, and one untrusted receipt denies its whole folder. {advice}.")


def key_at_hand(policy: PolicyFile) -> str | None:
    """What to give --key for a key that the policy trusts, if there is one here. No key service is asked."""
    for key in _candidates(policy):
        try:
            if _is_trusted(policy, open_signer(key)):
                return key
        except UsageError:
            continue
    return None


def _candidates(policy: PolicyFile) -> Iterator[str]:
    variable = os.environ.get(KEY_VARIABLE, "")
    if "-----BEGIN" in variable or os.path.isfile(variable):
        yield FROM_VARIABLE
    beside = [path.with_suffix("") for path in policy.trusted if path.suffix == ".pub"]
    yield from (from_here(path) for path in (*beside, LOCAL_KEY) if os.path.isfile(path))


def _is_trusted(policy: PolicyFile, signing: Signing) -> bool:
    return signing.public_key.id in {key.id for key in policy.trusted.values()}
