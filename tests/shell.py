"""Calling the commands in this process."""

import json

from typer.testing import CliRunner

from mirepr.cli import app


def mirepr(*arguments):
    return CliRunner().invoke(app, [str(x) for x in arguments], catch_exceptions=False)


def results(*arguments):
    done = mirepr(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)
