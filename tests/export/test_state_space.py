"""A convolution and linear attention with their states, exported to C with a free length."""

import numpy as np
import pytest
from graph_checks import normal
from onnx import helper
from onnx_models import graph, reference

from tilestep.export import to_c
from tilestep.onnx import InferenceSession


def layer(steps, width):
    feed = {"x": normal(1, steps, 2 * width), "beta": np.abs(normal(1, steps, 2)) / 3}
    feed |= {"past": normal(1, 3, 2 * width), "state": normal(1, 2, width, width)}
    convolution = {"domain": "com.microsoft", "activation": "silu", "channels_last": 1}
    attention = {"domain": "com.microsoft", "q_num_heads": 2, "kv_num_heads": 2, "update_rule": "delta"}
    nodes = [
        helper.make_node("CausalConvWithState", ["x", "taps", "", "past"], ["k", "recent"], **convolution),
        helper.make_node("LinearAttention", ["x", "k", "x", "state", "", "beta"], ["y", "present"], **attention),
    ]
    body = graph(nodes, feed, ["y", "recent", "present"], {"taps": normal(2 * width, 1, 4) / width**0.5 / 2})
    for value in body.input[:2]:
        value.type.tensor_type.shape.dim[1].dim_param = "steps"
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(body, ir_version=8, opset_imports=opsets).SerializeToString(), feed


@pytest.mark.parametrize("width", [8, 64])
def test_any_length(link, width):
    run = link(to_c(InferenceSession(layer(5, width)[0]), "model"))
    for steps in (1, 2, 21, 40):
        source, feed = layer(steps, width)
        expected = reference(source, feed)
        found = [np.empty_like(expected[0]), feed["past"], feed["state"]]  # the states are updated in place
        assert run(*feed.values(), *found, steps=steps) == (0, "success")
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
