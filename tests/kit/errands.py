"""Work for a helper process. As a program, it keeps one busy."""

import os
import sys
import time
from functools import partial
from pathlib import Path


def die(_):
    os._exit(3)


def stall(mark, _):
    Path(mark).touch()
    time.sleep(600)


if __name__ == "__main__":
    from embedding_assets.compute.helpers import Helpers
    from tests.kit import errands

    Helpers(1).call(partial(errands.stall, sys.argv[1]))
