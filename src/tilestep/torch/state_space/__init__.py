"""The state-space operators on tensors, and in the layers of Hugging Face's transformers."""

from tilestep.torch.state_space.operators import causal_conv, linear_attention, selective_scan

__all__ = ["causal_conv", "linear_attention", "selective_scan"]
