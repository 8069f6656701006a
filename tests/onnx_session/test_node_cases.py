"""ONNX's own test cases, for every operator that tilestep claims."""

import importlib
import os
import pkgutil
import random
import runpy
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases
from onnx_models import compiled, folded, reference

from tilestep.graph import Unsupported
from tilestep.onnx.importer import refusal
from tilestep.onnx.model import Model
from tilestep.onnx.operators import EXPANDED, OPERATORS

CLAIMED = sorted([name for domain, name in OPERATORS if not domain] + list(EXPANDED))
# ONNX has no case for these; test_control_flow.py has.
WITHOUT_CASES = {"ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase"}
WITHOUT_CASES |= {"SequenceInsert", "SequenceLength", "SplitToSequence"}
# The limits that the manual states
LIMITS = ("element type", "arrays of type", "is a sequence", "random numbers", "training mode", "before opset 9")
LIMITS += ("bools as bits", "more than two operands", "differ on auto_pad")
# Here ONNX Runtime differs from ONNX's reference, and tilestep follows it.
AS_ONNX_RUNTIME = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_resize_downsample_scales_linear_align_corners",
    "test_resize_downsample_scales_cubic_align_corners",
)


@cache
def cases():
    """Importing a module records its cases. `collect_testcases` would spend a minute on other operators."""
    wanted = {name.lower() for name in CLAIMED} | {"rangeop"}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    by_operator = defaultdict(list)
    for case in node_cases._NodeTestCases:
        graph = case.model.graph
        is_plain = all(value.type.HasField("tensor_type") for value in [*graph.input, *graph.output])
        is_plain &= all(value.type.tensor_type.elem_type != onnx.TensorProto.STRING for value in graph.input)
        if is_plain and "_expanded" not in case.name:
            by_operator[graph.node[0].op_type].append(case)
    return by_operator


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def passes(case, run):
    """False if it is past a stated limit."""
    inputs, outputs = ([as_array(value) for value in values] for values in case.data_sets[0])
    feed = {value.name: array for value, array in zip(case.model.graph.input, inputs, strict=True)}
    try:
        results = run(case.model, feed)
    except Unsupported as error:
        assert any(limit in str(error) for limit in LIMITS), f"{case.name}: {error}"
        return False
    if case.name in AS_ONNX_RUNTIME:
        outputs = reference(case.model.SerializeToString(), feed)
    for found, expected in zip(results, outputs, strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), case.name
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(found, expected, case.name)
        else:
            # The expected values of 16-bit floats were rounded at every step.
            rtol = {"bfloat16": 2**-6, "float16": 2**-8}.get(expected.dtype.name, case.rtol)
            found, expected = found.astype(np.float64), expected.astype(np.float64)
            # A transform's expected zeros hold the rounding errors of its largest terms.
            atol = 1e-6 * abs(expected).max() if "dft" in case.name or "stft" in case.name else case.atol
            np.testing.assert_allclose(found, expected, rtol, atol, err_msg=case.name)
    return True


def with_plan_time_values(model, feed):
    """Shapes, axes and scales are constants in real files; the cases feed them."""
    node = Model(model).graph.nodes[0]
    signature = OPERATORS.get(("", node.op_type))
    positions = signature.planned_inputs if signature else {"CenterCropPad": [1]}.get(node.op_type, [])
    if node.op_type in ("Loop", "Range") or node.op_type.endswith("Window"):
        positions = range(2 + (node.op_type == "Range"))
    return compiled(model, feed, [name for index, name in enumerate(node.inputs) if name and index in positions])


def by_folding(model, feed):
    results = folded(model, feed)
    return with_plan_time_values(model, feed) if any(x is None for x in results) else results  # a loop does not fold


@pytest.mark.parametrize("operator", [name for name in CLAIMED if name not in WITHOUT_CASES])
def test_the_references(operator):
    own = cases()[operator]
    assert not any(refusal(node) for case in own for node in Model(case.model).graph.nodes if operator != "Scan")
    assert sum(passes(case, by_folding) for case in own)


def sample():
    """`TILESTEP_ALL_NODE_CASES=1` compiles every case, which takes minutes."""
    names = [name for name in CLAIMED if name not in WITHOUT_CASES]
    return names if os.environ.get("TILESTEP_ALL_NODE_CASES") else random.Random(0).sample(names, 24)


@pytest.mark.parametrize("operator", sample())
def test_compiled(operator):
    own = random.Random(operator).sample(cases()[operator], len(cases()[operator]))
    outcomes = (passes(case, with_plan_time_values) for case in own)
    assert sum(outcomes) if os.environ.get("TILESTEP_ALL_NODE_CASES") else any(outcomes)


def test_the_manual_lists_the_operators():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_operators.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python docs/make_operators.py"
