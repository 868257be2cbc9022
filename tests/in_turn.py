"""Several commands in one process, since starting one takes longer than a tiny run."""

import json
import sys

if any("accelerator=sim" in arg for arg in sys.argv):
    import simulated

    simulated.install()

from steerlet.cli.main import run

sys.exit(max(run(args) for args in json.loads(sys.argv[1])))
