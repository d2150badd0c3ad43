"""Times the kernels and their peers: `python -m benchmarks --help`."""
