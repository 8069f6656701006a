import numpy as np
import pytest
from onnx_models import assert_compiled_whole, make_node, model


def scores(*shape):
    """With many ties."""
    return {"x": np.random.default_rng(shape).integers(-200, 200, shape).astype(np.float32)}


@pytest.mark.parametrize("attributes", [{}, {"axis": 0, "largest": 0}])
def test_top_k_at_changing_sizes(attributes):
    node = make_node("TopK", ["x", "k"], ["values", "positions"], **attributes)
    built = model([node], scores(6, 90), node.output, {"k": np.array([4])}, dynamic=(0, 1))
    assert_compiled_whole(built, scores(6, 90), scores(5, 32_000), scores(4, 4), take_all=True)


def test_k_as_the_attribute_that_it_once_was():
    node = make_node("TopK", ["x"], ["values", "positions"], k=4)
    assert_compiled_whole(model([node], scores(6, 90), node.output, opset=9), scores(6, 90))
