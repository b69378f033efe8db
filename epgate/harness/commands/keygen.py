"""`epgate keygen`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from epgate.harness.errors import Exit, UsageError
from epgate.harness.run.signing import create
from epgate.harness.views.text import one_line
from epgate.receipts import keys


def keygen(file: Annotated[Path, typer.Argument(help="Where to write the private key.")]) -> None:
    """Make a signing key: FILE, which only you can read, and FILE.pub for policies. Nothing is overwritten."""
    public = Path(f"{file}.pub")
    for path in (file, public):
        if os.path.lexists(path):
            raise UsageError(f"{path} already exists, and keygen never overwrites. Choose another name.")
    private_pem, public_pem = keys.generate()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        written = create(file, private_pem, 0o600)
        if written and not create(public, public_pem, 0o644):
            file.unlink()
            written = False
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from None
    if not written:
        raise UsageError(f"{file} or {public} has just been made by another process. Nothing was overwritten.")
    typer.echo(one_line(f"Wrote the private key {file}. Keep it out of git, and give it to `run --key`."))
    typer.echo(one_line(f"Wrote the public key {public} ({keys.read_public(public_pem).id}). List it under `trust`."))
    raise typer.Exit(Exit.PASSED)
