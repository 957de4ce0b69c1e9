import sys

from ._cli.main import command

sys.exit(command())
