"""Holding a finished graph against reference outputs."""
