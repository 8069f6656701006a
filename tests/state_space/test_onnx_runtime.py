"""ONNX Runtime's own versions of the operators. ONNX's cases for the standard ones run with the importer's tests."""

import numpy as np
import pytest
from graph_checks import normal
from onnx import helper
from onnx_models import assert_close, assert_compiled_whole, folded, graph, reference


def one_node(operator, inputs, feed, **attributes):
    node = helper.make_node(operator, inputs, ["y", "present"], domain="com.microsoft", **attributes)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph([node], feed, node.output), ir_version=8, opset_imports=opsets).SerializeToString()


def attention(rule, queries=2, keys=2, decays=2, betas=2):
    feed = {name: normal(2, 5, 4 * heads, seed=ord(name)) / 3 for name, heads in {"q": queries, "k": keys}.items()}
    feed |= {"v": normal(2, 5, 6), "state": normal(2, 2, 4, 3)}
    feed |= {"decay": -np.abs(normal(2, 5, decays))} if "gated" in rule else {}
    feed |= {"beta": np.abs(normal(2, 5, betas, seed=1)) / 2} if "delta" in rule else {}
    inputs = [name if name in feed else "" for name in ("q", "k", "v", "state", "decay", "beta")]
    return one_node("LinearAttention", inputs, feed, q_num_heads=queries, kv_num_heads=2, update_rule=rule), feed


def convolution(channels_last):
    x, state = (normal(2, steps, 6) if channels_last else normal(2, 6, steps) for steps in (5, 4))
    feed = {"x": x, "weight": normal(6, 1, 3), "bias": normal(6), "state": state}
    return one_node("CausalConvWithState", feed, feed, activation="silu", dilation=2, channels_last=channels_last), feed


CASES = [
    attention("gated_delta"),
    convolution(1),
    attention("linear", queries=4),
    attention("gated", decays=8),
    attention("delta", betas=1),
    attention("gated_delta", queries=1, keys=1),
    convolution(0),
]


@pytest.mark.parametrize("number", range(len(CASES)))
def test_the_importer(number):
    assert_close(folded(*CASES[number]), reference(*CASES[number]))


@pytest.mark.parametrize("number", range(2))
def test_a_session(number):
    assert_compiled_whole(*CASES[number])
