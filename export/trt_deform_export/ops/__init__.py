"""The operators in PyTorch, and their export as plugin nodes.

Every way to a model's graph imports this, so a torch that is too old is refused here.
"""

import torch

from trt_deform.errors import SetupError
from trt_deform.system.toolchain import numbers

#: The first with `torch.onnx.ops`, through which dynamo writes a plugin node.
OLDEST_TORCH = "2.8"

if numbers(torch.__version__) < numbers(OLDEST_TORCH):
    raise SetupError(
        f"Exporting needs torch {OLDEST_TORCH} or later, and this is {torch.__version__}.",
        "Run `pip install '.[export]'` in trt-deform's repository, in a new virtual environment "
        "if training needs the old torch. Or export with `torch.onnx.export`, and convert that "
        "file with `trt-deform rewrite`.",
    )
