"""What the command line imports, and the programs that it keeps."""

import os
import subprocess
import sys

from sfl_jax._cli import cache


def python(script, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SFL_", "JAX_COMP"))}
    options = {"capture_output": True, "text": True, "timeout": 120}
    result = subprocess.run([sys.executable, "-c", script], env=environment | variables, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_help_and_usage_errors_import_nothing_slow():
    script = """
import sys
from typer.testing import CliRunner
from sfl_jax._cli import app
lines = ["--help", *(f"{each.callback.__name__} --help" for each in app.registered_commands)]
assert {CliRunner().invoke(app, line).exit_code for line in lines} == {0}
lines = ["fti", "fit", "fit a.csv --order x", "show a --wrong"]
assert {CliRunner().invoke(app, line).exit_code for line in lines} == {2}
print([name for name in ("jax", "numpy", "pandas") if name in sys.modules])
"""
    assert python(script) == "[]\n"


# A command that counts the programs which it finds in the cache.
_COMMAND = """
import jax, typer
from sfl_jax._cli.shell import command
events, app = [], typer.Typer()
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
def work():
    print(jax.jit(lambda x: x + 1)(1), sum(event.endswith("cache_hits") for event in events))
app.command()(command(work))
app([])
"""


def test_the_cache_is_reused_repaired_and_optional(tmp_path):
    folder = tmp_path / "cache"

    def run(**variables):
        return python(_COMMAND, **{"SFL_CACHE_DIR": str(folder)} | variables)

    assert run(SFL_NO_CACHE="1") == "2 0\n" and not folder.exists()
    assert run() == "2 0\n"
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:50])
    assert [run(), run()] == ["2 0\n", "2 1\n"]
    assert run(SFL_CACHE_DIR=str(entry / "below a file")) == "2 0\n"
    entry.unlink()
    folder.chmod(0o500)
    assert run() == "2 0\n"


def test_the_oldest_entries_go_first_and_other_files_stay(tmp_path):
    for age, name in enumerate(["jit_c-1-cache", "jit_a-2-cache", "jit_b-3-cache", "notes.txt"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    cache._trim(tmp_path, cache._ENTRY, 250)
    assert sorted(os.listdir(tmp_path)) == ["jit_a-2-cache", "jit_c-1-cache", "notes.txt"]
