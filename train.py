"""The same as `steerlet train`."""

import sys

from steerlet.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
