"""Checking a finished graph against reference outputs."""
