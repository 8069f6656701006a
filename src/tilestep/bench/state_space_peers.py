"""The other libraries' selective scans and linear attention, as functions of the arrays by name."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from tilestep.bench import onnx_calls
from tilestep.bench.race import Prepared

Arrays = Mapping[str, Any]


def _modelling(name: str) -> Any:
    import_module("transformers").logging.set_verbosity_error()  # it warns that its CPU code is slow
    return import_module(f"transformers.models.{name}.modeling_{name}")


def transformers_scan(given: Arrays, use_mambapy: bool = False) -> list[Any]:
    tensors = [given[name] for name in ("u", "delta", "A", "B", "C", "D", "z", "delta_bias")]
    return [_modelling("mamba").mamba_selective_scan(*tensors, delta_softplus=True, use_mambapy=use_mambapy)]


def transformers_attention(given: Arrays) -> list[Any]:
    module, tensors = _modelling("qwen3_next"), [given[name] for name in ("q", "k", "v", "decay", "beta")]
    rule = module.torch_chunk_gated_delta_rule if given["q"].shape[1] > 1 else module.torch_recurrent_gated_delta_rule
    return list(rule(*tensors, initial_state=given["state"], output_final_state=True))


def jax_scan(arrays: Arrays, seed: np.ndarray | None) -> Prepared:
    """It is given time as the first axis, and so is not charged for transposing."""
    import jax
    import jax.numpy as jnp

    def forward(given: Arrays) -> Any:
        def step(h: Any, row: tuple[Any, ...]) -> tuple[Any, Any]:
            u, delta, b, c = row
            h = jnp.exp(delta[..., None] * given["A"]) * h + (delta * u)[..., None] * b[:, None]
            return h, jnp.einsum("bdn,bn->bd", h, c)

        u, delta = given["u"], jax.nn.softplus(given["delta"] + given["delta_bias"])
        y = jax.lax.scan(step, jnp.zeros((u.shape[1], *given["A"].shape)), (u, delta, given["B"], given["C"]))[1]
        return (y + given["D"] * u) * jax.nn.silu(given["z"])

    def both(given: Arrays, seed: Any) -> list[Any]:
        if seed is None:
            return [forward(given)]
        y, pull_back = jax.vjp(forward, given)
        return [y, *map(pull_back(seed)[0].get, arrays)]

    def moved(source: int, target: int, x: Any) -> np.ndarray:
        return np.moveaxis(np.asarray(x), source, target) if x.ndim == 3 else np.asarray(x)

    arguments = jax.device_put(jax.tree.map(partial(moved, -1, 0), (dict(arrays), seed)), jax.devices("cpu")[0])
    compiled = jax.jit(both).lower(*arguments).compile()
    return Prepared(lambda: jax.block_until_ready(compiled(*arguments)), lambda ys: [moved(0, -1, y) for y in ys])


def onnx_attention(arrays: Arrays, domain: str, run: Callable[..., Prepared], threads: int) -> Prepared:
    from onnx import TensorProto, helper

    shape = arrays["v"].shape
    feed = {name: x if name == "state" else x.reshape(*shape[:2], -1) for name, x in arrays.items()}
    inputs, outputs = ["q", "k", "v", "state", "decay", "beta"], ["y", "present"]
    node = helper.make_node(
        "LinearAttention", inputs, outputs, domain=domain, q_num_heads=shape[2], kv_num_heads=shape[2]
    )
    graph = helper.make_graph(
        [node],
        "attention",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in feed.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    opset = helper.make_opsetid(domain, 1 if domain else 27)
    model = helper.make_model(graph, ir_version=10, opset_imports=[opset]).SerializeToString()
    return run(onnx_calls.onnxruntime_session(model, threads), feed, lambda ys: [ys[0].reshape(shape), ys[1]])
