"""Public data that is not in the repository. A test that needs it skips without it."""

import os
from pathlib import Path

BCCD = Path(os.environ.get("TRT_DEFORM_BCCD", Path(__file__).parents[2] / "shared/data/bccd"))
