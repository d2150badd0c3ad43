"""The files that are read and written: models, engines, examples, arrays and images."""
