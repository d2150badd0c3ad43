import sys

from trt_deform.cli import main

sys.exit(main())
