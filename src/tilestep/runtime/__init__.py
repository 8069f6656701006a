"""Specialises, caches and launches kernels."""
