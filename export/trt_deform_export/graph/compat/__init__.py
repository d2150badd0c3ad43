"""Legalizing a graph for the TensorRT of a JetPack.

`targets` is the entry point. An op that a target lacks is replaced from `decompositions`; one that
its parser refuses or misreads is listed in `parser_bugs`, with its workaround if it has one.
"""
