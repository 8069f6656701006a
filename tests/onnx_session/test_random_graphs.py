"""Seeded random graphs, with attributes in combinations that ONNX's own cases lack, against ONNX Runtime."""

import os

import numpy as np
import onnxruntime
import pytest
from onnx_models import assert_close, compiled, folded, make_node, model

from tilestep.onnx import InferenceSession

SEEDS = int(os.environ.get("TILESTEP_RANDOM_GRAPHS", 0))  # a longer search than the suite's
UNARY = ("Relu", "Tanh", "Sigmoid", "Abs", "Neg", "Erf", "Sin", "Softplus", "Softsign", "LeakyRelu", "Elu")


class Builder:
    """Each method proposes a node that reads `x`. ONNX Runtime gives its result, or turns it down."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick(9, 11, 13, 17, 19, 21)
        self.feed = {"v0": self.floats(*self.ints(1, 3, 1), *self.ints(1, 6, 1), *self.ints(3, 12, self.pick(1, 2)))}
        self.values, self.nodes, self.constants = dict(self.feed), [], {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def ints(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def floats(self, *shape):
        return self.rng.uniform(-1, 1, shape).astype(np.float32)

    def axis(self, x):
        return int(self.rng.integers(-x.ndim if self.opset >= 11 else 0, x.ndim))

    def moved(self, op, since, attributes=None, **operands):
        """Attributes that became inputs in opset `since`."""
        if self.opset < since:
            return op, [], (attributes or {}) | operands
        return op, [np.array(operand, np.int64) for operand in operands.values()], attributes or {}

    def unary(self, x):
        return (
            self.pick(*UNARY),
            [],
            {},
        )

    def binary(self, x):
        alike = [name for name, other in self.values.items() if other.shape == x.shape]
        other = self.floats(*[self.pick(1, size) for size in x.shape][self.pick(0, 1) :])
        return self.pick("Add", "Sub", "Mul", "Max", "PRelu"), [self.pick(other, *alike)], {}

    def transpose(self, x):
        return "Transpose", [], {"perm": self.rng.permutation(x.ndim).tolist()}

    def reshape(self, x):
        kept = [0] * int(self.rng.integers(x.ndim))
        return "Reshape", [np.array(kept + self.pick([-1], [-1, x.shape[-1]], [2, -1], [x.shape[-1], -1]))], {}

    def slice(self, x):
        axis = self.axis(x)
        size, step = x.shape[axis], self.pick(1, 1, 2, -1, -3)
        start, end = self.ints(-size - 2, size + 2, 2)
        steps = {"steps": [step]} if self.opset >= 10 else {}
        end = self.pick(end, 2**63 - 1 if step > 0 else -(2**63))
        return self.moved("Slice", 10, starts=[start], ends=[end], axes=[axis], **steps)

    def concat(self, x):
        axis = self.axis(x)
        alike = [name for name, other in self.values.items() if other.shape == x.shape]
        return "Concat", [self.pick(self.floats(*x.shape).take([0], axis), *alike)], {"axis": axis}

    def gather(self, x):
        axis = self.axis(x)
        return "Gather", [self.rng.integers(-x.shape[axis], x.shape[axis], self.pick((), 3, (2, 2)))], {"axis": axis}

    def scatter(self, x):
        rows = self.rng.permutation(x.shape[0])[: self.pick(1, 2), None]
        return "ScatterND", [rows, self.floats(len(rows), *x.shape[1:])], {}

    def unsqueeze(self, x):
        return self.moved("Unsqueeze", 13, axes=[self.axis(x)])

    def pad(self, x):
        mode = self.pick("constant", "edge", "reflect")
        pads = [self.ints(-(mode == "constant"), min(2, size - 1), 1)[0] for size in x.shape * 2]
        return self.moved("Pad", 11, {"mode": mode}, pads=pads)

    def reduce(self, x):
        op = "Reduce" + self.pick("Sum", "Mean", "Max", "Min", "L2", "LogSumExp")
        axes = sorted({self.axis(x) % x.ndim, self.axis(x) % x.ndim})
        return self.moved(op, 13 if op == "ReduceSum" else 18, {"keepdims": self.pick(0, 1, 1)}, axes=axes)

    def softmax(self, x):
        return self.pick("Softmax", "LogSoftmax"), [], {"axis": self.axis(x)}

    def cumsum(self, x):
        return "CumSum", [np.array(self.axis(x))], {"exclusive": self.pick(0, 1), "reverse": self.pick(0, 1)}

    def normalise(self, x):
        if self.pick(0, 1) or x.ndim < 2:
            return "LayerNormalization", [self.floats(x.shape[-1]), self.floats(x.shape[-1])], {"epsilon": 1e-2}
        op, count = self.pick(("InstanceNormalization", 2), ("BatchNormalization", 4))
        return op, [abs(self.floats(x.shape[1])) for _ in range(count)], {"epsilon": 1e-2}

    def matmul(self, x):
        return "MatMul", [self.floats(*self.pick((), x.shape[:-2]), x.shape[-1], self.pick(1, 5, 17))], {}

    def window(self, x):
        rank = max(x.ndim - 2, 1)
        taps = [self.ints(1, min(4, (size + 1) // 2), 1)[0] for size in x.shape[-rank:]]
        attributes = {"kernel_shape": taps, "strides": self.ints(1, 3, rank)}
        if self.pick(0, 0, 1) and min(taps) > 1:
            return attributes | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        attributes["pads"] = [self.ints(0, size - 1, 1)[0] for size in taps * 2]
        return attributes | self.pick({}, {"dilations": self.ints(1, 2, rank)})

    def conv(self, x):
        attributes, channels = self.window(x), x.shape[1 % x.ndim]
        groups, each, taps = self.pick(1, channels), self.pick(1, 2, 5), attributes["kernel_shape"]
        bias = self.pick([], [self.floats(groups * each)])
        if self.pick(0, 1):
            return (
                "Conv",
                [self.floats(groups * each, channels // groups, *taps), *bias],
                attributes | {"group": groups},
            )
        attributes["output_padding"] = [self.ints(0, stride - 1, 1)[0] for stride in attributes["strides"]]
        return "ConvTranspose", [self.floats(channels, each, *taps), *bias], attributes | {"group": groups}

    def pool(self, x):
        attributes = self.window(x) | self.pick({}, {"ceil_mode": 1})
        return self.pick(
            ("MaxPool", [], attributes), ("AveragePool", [], attributes | {"count_include_pad": self.pick(0, 1)})
        )

    def resize(self, x):
        scales = np.float32([1, 1, *(self.pick(0.6, 1, 1.5, 2, 3) for _ in x.shape[2:])])
        if self.opset < 11:
            return "Upsample", [scales], {"mode": self.pick("nearest", "linear")}
        attributes = {
            "mode": self.pick("nearest", "linear", "cubic"),
            "coordinate_transformation_mode": self.pick(
                "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
            ),
            "nearest_mode": self.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        }
        return "Resize", [np.float32([]), scales], attributes

    def grow(self):
        kinds = "unary binary transpose reshape slice concat gather scatter unsqueeze pad reduce softmax cumsum"
        kinds += " normalise matmul conv conv conv pool pool resize"
        source = self.pick(*list(self.values)[-2:])
        op, operands, attributes = getattr(self, self.pick(*kinds.split()))(self.values[source])
        name = f"v{len(self.values)}"
        names = [each if type(each) is str else f"{name}_{index}" for index, each in enumerate(operands)]
        constants = {key: each for key, each in zip(names, operands, strict=True) if type(each) is not str}
        node = make_node(op, [source, *names], [name], **attributes)
        feed = {key: self.values[key] for key in node.input if key in self.values}
        try:
            (result,) = plain_session(model([node], feed, [name], constants, opset=self.opset).SerializeToString()).run(
                None, feed
            )
        except Exception:
            return
        if 0 < result.size < 4000 and 0 < result.ndim < 6 and abs(result).max() < 100:
            self.values[name] = result
            self.nodes.append(node)
            self.constants |= constants

    def model(self, count, dynamic=()):
        while len(self.nodes) < count:
            self.grow()
        outputs = [
            name for name in list(self.values)[1:] if self.pick(0, 0, 1) or not any(name in n.input for n in self.nodes)
        ]
        built = model(self.nodes, self.feed, outputs, self.constants, dynamic, opset=self.opset).SerializeToString()
        return built, [self.values[name] for name in outputs]


def plain_session(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(source, options)


@pytest.mark.parametrize("seed", range(SEEDS or 60))
def test_by_the_references(seed):
    builder = Builder(seed)
    source, expected = builder.model(6)
    assert_close(folded(source, builder.feed), expected, 1e-4)


@pytest.mark.parametrize("seed", range(1000, 1000 + (SEEDS or 6)))
def test_compiled(seed):
    builder = Builder(seed)
    source, expected = builder.model(10)
    assert_close(compiled(source, builder.feed), expected, 1e-4)


@pytest.mark.parametrize("seed", range(2000, 2000 + (SEEDS or 2)))
def test_with_sizes_that_change(seed):
    builder = Builder(seed)
    source, _ = builder.model(4, dynamic=range(4))
    ours, theirs = InferenceSession(source), plain_session(source)
    batch, *middle, length = builder.feed["v0"].shape
    for more_rows, more_steps in (0, 0), (0, 5), (0, 2), (0, 13), (1, 4), (2, 0), (0, 6):
        feed = {"v0": builder.floats(batch + more_rows, *middle, length + more_steps)}
        try:
            expected = theirs.run(None, feed)
        except Exception as error:
            with pytest.raises(type(error)):
                ours.run(None, feed)
        else:
            assert_close(ours.run(None, feed), expected, 1e-4)
    assert ours.report[0].taken
