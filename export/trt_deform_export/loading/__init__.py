"""Models named on the command line, and their weights. No code in a checkpoint is ever run."""
