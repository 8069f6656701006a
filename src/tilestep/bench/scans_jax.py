"""The recurrences of `scans_torch` for `jax.lax.scan`, with the work that needs no carry done before the loop.

Each takes the module's parameters by name, and then its inputs.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import log_sigmoid, sigmoid

Weights = dict[str, Any]


def _linear(weights: Weights, name: str, x: Any) -> Any:
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def li_gru(weights: Weights, w: Any) -> Any:
    def step(h: Any, w: Any) -> tuple[Any, Any]:
        u = _linear(weights, "u", h)
        u = u - u.mean(1, keepdims=True)
        candidate, update = jnp.split(w + u * lax.rsqrt((u * u).mean(1, keepdims=True) + 1e-5), 2, 1)
        h = sigmoid(update) * h + (1 - sigmoid(update)) * jax.nn.relu(candidate)
        return h, h

    return lax.scan(step, jnp.zeros((w.shape[1], w.shape[2] // 2)), w)[1]


def cfc(weights: Weights, x: Any, elapsed: Any) -> Any:
    w_x, w_h = jnp.split(weights["backbone.weight"], [x.shape[2]], 1)

    def step(h: Any, given: tuple[Any, Any]) -> tuple[Any, Any]:
        x = 1.7159 * jnp.tanh(0.666 * (given[0] + h @ w_h.T))
        first, second, a, b = (_linear(weights, name, x) for name in ("ff1", "ff2", "time_a", "time_b"))
        blend = sigmoid(a * given[1] + b)
        h = jnp.tanh(first) * (1 - blend) + blend * jnp.tanh(second)
        return h, h

    return lax.scan(step, jnp.zeros((x.shape[1], w_h.shape[1])), (x @ w_x.T + weights["backbone.bias"], elapsed))[1]


@jax.custom_jvp
def _spike(excess: Any) -> Any:
    return (excess > 0).astype(excess.dtype)


_spike.defjvps(lambda tangent, _, excess: tangent / (25 * abs(excess) + 1) ** 2)


def lif(weights: Weights, currents: Any) -> Any:
    beta = jnp.clip(weights["beta"], 0, 1)

    def step(potential: Any, current: Any) -> tuple[Any, Any]:
        potential = beta * potential + current - (potential - 1 > 0)
        return potential, _spike(potential - 1)

    return lax.scan(step, jnp.zeros_like(currents[0]), currents)[1]


def rg_lru(weights: Weights, x: Any) -> Any:
    def gate(name: str) -> Any:
        w = weights[f"w_{name}"]
        gates = jnp.einsum("tbhi,hij->tbhj", x.reshape(*x.shape[:2], len(w), -1), w) + weights[f"b_{name}"]
        return sigmoid(gates).reshape(x.shape)

    def step(h: Any, given: tuple[Any, Any]) -> tuple[Any, Any]:
        return (given[0] * h + given[1],) * 2

    log_a = -8 * gate("a") * jax.nn.softplus(weights["rate"])
    return lax.scan(step, jnp.zeros_like(x[0]), (jnp.exp(log_a), jnp.sqrt(1 - jnp.exp(2 * log_a)) * gate("x") * x))[1]


def slstm(weights: Weights, x: Any) -> Any:
    def step(carry: tuple[Any, ...], x: Any) -> tuple[Any, Any]:
        h, c, n, old = carry
        i, f, z, o = jnp.unstack(x + jnp.einsum("bhi,ghij->bghj", h, weights["r"]) + weights["bias"], axis=1)
        m = jnp.maximum(i, old + log_sigmoid(f))
        i, f = jnp.exp(i - m), jnp.exp(old + log_sigmoid(f) - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = sigmoid(o) * c / n
        return (h, c, n, m), h

    return lax.scan(step, (jnp.zeros_like(x[0, :, 0]),) * 4, x)[1]


def mlstm(weights: Weights, q: Any, k: Any, v: Any, i: Any, f: Any) -> Any:
    def step(carry: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Any, Any]:
        (c, n, old), (q, k, v, i, log_f) = carry, given
        m = jnp.maximum(log_f + old, i)
        i, f = jnp.exp(i - m), jnp.exp(log_f + old - m)
        c, n = f[..., None] * c + (i * k)[..., None] * v[..., None, :], f * n + i * k
        scale = jnp.maximum(abs((q * n).sum(-1, keepdims=True)), jnp.exp(-m)) + 1e-6
        return (c, n, m), jnp.einsum("bhk,bhkv->bhv", q, c) / scale

    carry = jnp.zeros((*q.shape[1:], q.shape[-1])), jnp.zeros_like(q[0]), jnp.zeros_like(i[0])
    return lax.scan(step, carry, (q, k / k.shape[-1] ** 0.5, v, i, log_sigmoid(f)))[1]


def rwkv7(weights: Weights, r: Any, w: Any, k: Any, v: Any, key: Any, rate: Any) -> Any:
    def step(state: Any, given: tuple[Any, ...]) -> tuple[Any, Any]:
        r, w, k, v, a, b = given
        removed = jnp.einsum("bhvk,bhk->bhv", state, a)
        state = state * w[..., None, :] + removed[..., None] * b[..., None, :] + v[..., None] * k[..., None, :]
        return state, jnp.einsum("bhvk,bhk->bhv", state, r)

    key = key / jnp.linalg.norm(key, axis=-1, keepdims=True)
    xs = r, jnp.exp(-0.606531 * sigmoid(w)), k, v, -key, key * sigmoid(rate)
    return lax.scan(step, jnp.zeros((*r.shape[1:], r.shape[-1])), xs)[1]


def conv_lstm(weights: Weights, x: Any) -> Any:
    w = weights["conv.weight"].transpose(2, 3, 1, 0)

    def step(carry: tuple[Any, Any], x: Any) -> tuple[Any, Any]:
        both = jnp.concatenate([x, carry[0]], -1)
        gates = lax.conv_general_dilated(both, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        i, f, o, g = jnp.split(gates + weights["conv.bias"], 4, -1)
        c = sigmoid(f) * carry[1] + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((x.shape[1], *x.shape[3:], w.shape[-1] // 4))
    return jnp.moveaxis(lax.scan(step, (zeros, zeros), jnp.moveaxis(x, 2, -1))[1], -1, 2)


def biquad(weights: Weights, x: Any) -> Any:
    a, b = weights["a"], weights["b"]

    def step(delays: tuple[Any, Any], x: Any) -> tuple[Any, Any]:
        y = b[0] * x + delays[0]
        return (b[1] * x - a[0] * y + delays[1], b[2] * x - a[1] * y), y

    return lax.scan(step, (jnp.zeros_like(x[0]),) * 2, x)[1]


def attention_decoder(weights: Weights, tokens: Any, memory: Any) -> Any:
    keys, (w_token, w_context) = _linear(weights, "key", memory), jnp.split(weights["cell.weight_ih"], 2, 1)

    def step(h: Any, from_token: Any) -> tuple[Any, Any]:
        scores = _linear(weights, "score", jnp.tanh(keys + _linear(weights, "query", h)[:, None]))[..., 0]
        context = jnp.einsum("bs,bsh->bh", jax.nn.softmax(scores, 1), memory)
        x = jnp.split(from_token + context @ w_context.T, 3, 1)
        u = jnp.split(h @ weights["cell.weight_hh"].T + weights["cell.bias_hh"], 3, 1)
        n = jnp.tanh(x[2] + sigmoid(x[0] + u[0]) * u[2])
        h = n + sigmoid(x[1] + u[1]) * (h - n)
        return h, h

    from_tokens = weights["embedding.weight"][tokens] @ w_token.T + weights["cell.bias_ih"]
    return _linear(weights, "out", lax.scan(step, jnp.zeros_like(memory[:, 0]), from_tokens)[1])


def greedy_decoder(weights: Weights, h: Any, *, most: int) -> Any:
    """A scan cannot end early, so this is the same only where the decoder makes all of its steps."""

    def step(carry: tuple[Any, ...], _: None) -> tuple[Any, Any]:
        h, c, token = carry
        gates = weights["embedding.weight"][token] @ weights["cell.weight_ih"].T + h @ weights["cell.weight_hh"].T
        i, f, g, o = jnp.split(gates + weights["cell.bias_ih"] + weights["cell.bias_hh"], 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        logits = _linear(weights, "out", h)
        return (h, c, logits.argmax(-1)), logits

    return lax.scan(step, (h, jnp.zeros_like(h), jnp.ones(len(h), int)), length=most)[1]
