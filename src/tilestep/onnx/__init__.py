"""ONNX models, compiled whole, behind ONNX Runtime's interface."""

from tilestep.onnx.errors import InvalidInput
from tilestep.onnx.installing import install, uninstall
from tilestep.onnx.session import InferenceSession
from tilestep.onnx.summary import NodeReport

__all__ = ["InferenceSession", "InvalidInput", "NodeReport", "install", "uninstall"]
