"""ONNX models, with their recurrent nodes on tilestep and the rest on ONNX Runtime."""

from tilestep.onnx.choice import NodeReport
from tilestep.onnx.session import InferenceSession
from tilestep.onnx.values import InvalidInput

__all__ = ["InferenceSession", "InvalidInput", "NodeReport"]
