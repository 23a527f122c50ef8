"""The `sfl` command."""

import typer

from .commands import demo, export, fit, forecast, score, show, simulate
from .shell import command

app = typer.Typer(
    help="Learn differential equations from noisy, irregularly sampled trajectories.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for function in (fit, score, forecast, simulate, show, export, demo):
    app.command()(command(function))
