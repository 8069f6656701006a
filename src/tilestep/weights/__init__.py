"""Frozen stacks from saved weights."""
