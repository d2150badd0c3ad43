"""Noisy arguments for a site."""

from .registry import Site

perturbed = Site.perturbed
