"""The error for a feed or a model that is wrong."""

from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument


class InvalidInput(InvalidArgument, ValueError):
    """A feed or a model that has no meaning. Code that catches ONNX Runtime's error catches this too."""
