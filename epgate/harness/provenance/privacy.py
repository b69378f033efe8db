"""Keeps absolute paths, the user's name and secrets out of receipts."""

import contextlib
import getpass
import os
import re
from pathlib import Path

from epgate.harness.provenance.places import PACKAGE, STDLIB

_SECRET_NAME = re.compile(r"(^|_)(\w*KEY|TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|PAT|PIN)(_|$)", re.I)
_SECRET = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|\Z)"
    r"|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"
    r"|\b(hf_|gh[pousr]_|github_pat_|hvs\.|sk-)[\w-]{20,}|\bAKIA[A-Z0-9]{16}\b",
    re.DOTALL,
)
# A quoted path may hold spaces. A lone slash, a ratio and a URL are not paths.
_PATH = re.compile(
    r"""(?<=["'])/[^"'\n/]+/[^"'\n]*(?=["'])"""
    r"""|(?:(?<![\w./)\]>*~-])|(?<=file://)|(?<=\s-[IL]))/(?:[\w.@+~%=-]+/)+[\w.@+~%=-]*"""
)


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable looks like a credential."""
    # MoE code has keys and tokens of its own, such as TUNING_KEY=h100, and no credential is that short.
    short = len(value) < 12 and not re.search(r"SECRET|PASS|PIN$", name, re.IGNORECASE)
    return bool((_SECRET_NAME.search(name) and not short) or _SECRET.search(value))


def encodable(text: str) -> str:
    """The text with its lone surrogates escaped, as UTF-8 needs. A path so changed is found nowhere."""
    return text.encode(errors="backslashreplace").decode()


def scrub(text: str) -> str:
    """The text with paths cut down to what identifies the file, and without the user's name or any secret."""
    text = _SECRET.sub("<secret>", encodable(text))
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) or "PRIVATE KEY-----" in value:
            for line in value.splitlines():
                if len(line) >= 8 and line in text:
                    text = text.replace(line, "<secret>")
    if "/" in text:
        text = _shorten(text)
    with contextlib.suppress(KeyError, OSError):
        text = re.sub(rf"(?<![^\W_])(?<![<-]){re.escape(getpass.getuser())}(?![^\W_])", "<user>", text)
    return text


def _shorten(text: str) -> str:
    text = re.sub(r"(?<![\w.])/[^\s\"']*/(?:site|dist)-packages/", "", text)
    home = str(Path.home())
    for folder in sorted({*STDLIB, f"{PACKAGE.parent}/", f"{os.getcwd()}/"}, key=len, reverse=True):
        if folder.count("/") > 2 or folder == f"{home}/":
            text = re.sub(rf"(?<![\w./]){re.escape(folder)}", "", text)
    text = _PATH.sub(lambda match: match[0].rstrip("/").rpartition("/")[2], text)
    return re.sub(rf"(?<![\w./]){re.escape(home)}\b", "~", text) if len(home) > 1 else text
