"""Operators, written in the public language."""
