"""`trainer-compiler report`."""

from __future__ import annotations

from pathlib import Path

import click

from trainer_compiler.report.forms import FORMS, read_report
from trainer_runtime.cli import Folder


@click.command()
@click.argument("folder", metavar="DIR", type=Folder())
@click.option(
    "--format",
    "form",
    type=click.Choice(list(FORMS), case_sensitive=False),
    default="text",
    show_default=True,
    help="A trace opens in Perfetto.",
)
@click.option(
    "--profile",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Set the times that `python DIR rehearse --profile` wrote beside the predictions.",
)
def report(folder: Path, form: str, profile: Path | None) -> None:
    """Print the report of a build."""
    click.echo(read_report(folder, form, profile).encode(), nl=False)
