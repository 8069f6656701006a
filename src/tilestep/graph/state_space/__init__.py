"""Mamba's selective scan, linear attention, and the causal convolution that comes before either."""

from tilestep.graph.state_space.functions import causal_conv, linear_attention, selective_scan

__all__ = ["causal_conv", "linear_attention", "selective_scan"]
