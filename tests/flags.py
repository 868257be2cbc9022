"""The flags that a command's help lists."""

import contextlib
import io
import re
import shlex
from functools import cache

from steerlet.cli.main import run


@cache
def flags_of(command):
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.suppress(SystemExit):
        run([*shlex.split(command), "--help"])
    return frozenset(re.findall(r"^  (?:-\w, )?(--[\w.]+)", out.getvalue(), re.MULTILINE))
