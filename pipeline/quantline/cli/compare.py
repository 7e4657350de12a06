"""`compare`: the tool `evaluate`, as a command of its own."""

from quantline.cli.shell import app
from quantline.tools.evaluate import command

app.command("compare")(command)
