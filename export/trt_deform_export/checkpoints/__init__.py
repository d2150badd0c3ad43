"""Weights from what training frameworks save, without running any code that a file holds."""
