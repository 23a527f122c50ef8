"""The `sfl` command."""

import typer

from .demo import demo
from .fit import fit
from .shell import command
from .show import show
from .simulate import simulate

app = typer.Typer(
    help="Learn differential equations from noisy, irregularly sampled trajectories.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for function in (fit, simulate, show, demo):
    app.command()(command(function))
