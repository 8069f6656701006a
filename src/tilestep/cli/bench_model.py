"""`tilestep bench MODEL`: a user's own file, before and after."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilestep as ts
from tilestep.bench import onnx_calls, peers, report
from tilestep.bench.problem import TOLERANCES, Problem, parameter_names
from tilestep.bench.race import Contestant, Prepared, race
from tilestep.bench.rows import Settings
from tilestep.bench.workloads import StackShape
from tilestep.cli.model import (
    Arrays,
    AudioModel,
    OnnxModel,
    StackModel,
    feed_for,
    open_model,
    output_file,
    plain_errors,
)

_TRAINED = 1e-3  # the relative error allowed: trained models amplify rounding far more than random weights do
_USUAL_RATE = 48_000  # for a file that does not give its own
Field = tuple[Callable[[], Any], list[Contestant], list[np.ndarray]]  # our call, the peers and the right answer


def run(args: argparse.Namespace) -> int:
    if args.only or args.models or args.sweep or args.plot or args.interface != Settings.interface:
        raise ValueError(
            "--only, --models, --sweep, --plot and --interface are for the suites, and do not go with a MODEL"
        )
    with output_file(args.json, args) as json_path, plain_errors():
        model = open_model(args)
        feed, threads = feed_for(model.inputs, args, invent=True), ts.get_num_threads()
        outputs = list(model.run(feed).values())  # so that a bad input is an error, and not a failed contestant
        call, rivals, expected = _field(model, feed, outputs)
        ours = Contestant("tilestep", "", threads, lambda: Prepared(call, lambda _: outputs))
        types = [args.precision, *(array.dtype.name for array in feed.values())]
        tolerance = max(_TRAINED, *(10 * TOLERANCES.get(name, 0.0) for name in types))
        scores = race([ours], Settings(threads, peers=args.peers).admitted(rivals), expected, tolerance, args.budget)
        if json_path:
            entries = [report.score_record(score) for score in scores]
            json_path.write_text(json.dumps({"machine": report.machine(), "contestants": entries}, indent=1))

    print(", ".join(f"{name}: {array.dtype}{list(array.shape)}" for name, array in feed.items()))
    print(f"{model}\n")
    lines = [
        [
            score.label,
            str(score.threads),
            report.duration(score.seconds) if score.rounds else "",
            "" if score.error is None or not rivals else f"{score.error:.0e}",
            (score.failure or "").partition("\n")[0],
        ]
        for score in scores
    ]
    print(report.columns([["library", "threads", "time", "error", "failure"], *lines], left={0, 4}))
    after, before = scores[0], min(scores[1:], key=lambda score: score.seconds, default=None)
    if before and before.rounds and after.rounds:
        times = f"before {report.duration(before.seconds)} ({before.label}), after {report.duration(after.seconds)}"
        print(f"\n{times}: {before.seconds / after.seconds:.2f}x")
    elif not rivals:
        print("\nNo peer runs this model, so the answer was not checked.")
    if isinstance(model, AudioModel) and after.rounds:
        rate = float(model.model.sample_rate or _USUAL_RATE)
        print(f"At {rate:.0f} Hz it is {len(feed['x']) / rate / after.seconds:.0f} times faster than real time.")
    return int(bool(after.failure))


def _field(model: OnnxModel | StackModel | AudioModel, feed: Arrays, outputs: list[np.ndarray]) -> Field:
    if isinstance(model, OnnxModel):
        return _against_onnx_runtime(model, feed, outputs)
    if isinstance(model, StackModel):
        return _against_peers(model, feed, outputs)
    return partial(model.model, **feed), [], outputs


def _against_onnx_runtime(model: OnnxModel, feed: Arrays, outputs: list[np.ndarray]) -> Field:
    call, ways = partial(model.session.run, None, feed), peers.onnx_model(lambda: model.path, feed)
    try:
        expected = onnx_calls.onnxruntime_session(model.path, 1).run(None, feed)
    except Exception as error:
        print(f"ONNX Runtime alone does not run this model: {error}")
        return call, [], outputs
    return call, peers.contestants(ways, ts.get_num_threads()), expected


def _against_peers(model: StackModel, feed: Arrays, outputs: list[np.ndarray]) -> Field:
    """The peers have only the plain LSTM and GRU. They get the same weights and inputs, with steps first."""
    stack, call = model.stack, partial(model.stack, *model.arguments(feed))
    plain = next((name for name in ("lstm", "gru") if stack.cell.body is getattr(ts.cells, name).body), None)
    usual = {"gate_order": "ifgo", "forget_bias": 0.0, "cell_clip": None}
    if plain is None or not stack.cell.options.items() <= usual.items() or feed["x"].ndim != 3:
        return call, [], outputs
    x = np.ascontiguousarray(feed["x"].swapaxes(0, 1)) if stack.batch_first else feed["x"]
    directions = 1 + stack.bidirectional
    shape = StackShape("", "model", plain, len(x), *x.shape[1:], stack.hidden_size, stack.num_layers, directions)  # type: ignore[call-arg]
    no_bias = np.zeros(stack.cell.gates * stack.hidden_size, stack.dtype)
    names = [name for index in np.ndindex(stack.num_layers, directions) for name in parameter_names(*index)]
    given = feed.keys() & model.states
    state = tuple(feed.get(name, np.zeros_like(outputs[1])) for name in model.states if given)
    problem = Problem(shape, dict.fromkeys(names, no_bias) | stack.weights(), x, state, feed.get("lengths"))
    if stack.batch_first:
        outputs[0] = outputs[0].swapaxes(0, 1)
    ways = peers.float32(problem) if stack.dtype == ts.float32 else peers.pytorch(problem)
    return call, peers.contestants(ways, ts.get_num_threads()), problem.expected()
