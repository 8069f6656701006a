"""The JavaScript module of a WebAssembly export, as its users call it."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import tilestep as ts
from tilestep.export import to_c

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="Node is not installed")


def in_node(folder, script):
    """What the script passes to `give`."""
    start = 'import { load } from "./model.mjs"; const give = (x) => console.log(JSON.stringify(x));'
    start += "const failure = async (f) => { try { await f(); } catch (error) { return error.message; } };"
    (folder / "main.mjs").write_text(start + script)
    return json.loads(subprocess.check_output(["node", folder / "main.mjs"], timeout=120))


def test_blocks_of_any_size_with_weights_given_at_run_time(tmp_path):
    rng = np.random.default_rng(0)
    weights = {"weight_ih_l0": rng.normal(0, 1, (24, 1)), "weight_hh_l0": rng.normal(0, 0.3, (24, 8))}
    weights, x = {name: np.float32(w) for name, w in weights.items()}, np.float32(rng.normal(0, 1, (11, 1, 1)))
    stack = ts.Stack.from_weights(weights)
    to_c(stack, "model", cpu="wasm", weights_at_run_time=True).save(tmp_path)
    script = f"const weights = {json.dumps({name: w.ravel().tolist() for name, w in weights.items()})};"
    script += f"const x = {x.ravel().tolist()};"
    script += """
        const model = await load({ sizes: { steps: 8 }, weights }), y = [];
        for (const [start, steps] of [[0, 8], [8, 3]]) {
          model.inputs.x.set(x.slice(start, start + steps));
          model.run({ steps });
          model.inputs.h0.set(model.outputs.h);
          y.push(...model.outputs.y.subarray(0, steps * 8));
        }
        give([y, await failure(() => model.run({ steps: 9 })), await failure(() => load({ weights })),
              await failure(() => load({ sizes: { steps: 8 } })),
              await failure(() => load({ sizes: { steps: 2 ** 30 }, weights })),
              await failure(() => (model.inputs.x = new Float32Array(8)))]);
    """
    y, *failures = in_node(tmp_path, script)
    np.testing.assert_allclose(y, stack(x)[0].ravel(), atol=1e-6)
    expected = ["steps is 9; expected", "steps is undefined", "has no elements; expected 24", "4 GiB", "read only"]
    assert [words in message for words, message in zip(expected, failures, strict=True)] == [True] * 5


def test_a_failed_check_throws_its_message(tmp_path):
    message = '*/ ${naïve} @name "100%"'

    @ts.kernel
    def positive(x):
        ts.check(x[:] > 0, message)

    exported = to_c(positive.program(1, np.ones(4, np.int64)), "model", cpu="wasm")
    exported.save(tmp_path)
    script = "const model = await load(), first = await failure(() => model.run());"
    assert in_node(tmp_path, script + "model.inputs.x.fill(1n); model.run(); give(first);") == message

    with pytest.raises(ValueError, match="dense"):
        to_c(positive.program(1, np.ones(8)[::2]), "model", cpu="wasm")
    (tmp_path / "model.mjs").write_text("mine")
    with pytest.raises(FileExistsError):
        exported.save(tmp_path)
