"""Where the repository is, and data that is not in it. A test skips without the data it needs."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
SHARED = REPOSITORY.parent / "shared"
BCCD = Path(os.environ.get("TRT_DEFORM_BCCD", SHARED / "data/bccd"))
