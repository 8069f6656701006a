"""The JavaScript module of a WebAssembly export, as its users call it."""

import json
import re
import shutil
import subprocess
import threading
import wave
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tilestep as ts
from tilestep.bench import models
from tilestep.cli import main
from tilestep.export import to_c

ROOT = Path(__file__).parents[2]
MODELS = {model.name: model for model in models.MODELS}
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


def file_of(model, folder):
    if model.fetch:
        model.fetch(path := folder / model.file)
    elif not (path := ROOT.parent / "shared" / "models" / model.file).exists():
        pytest.skip(f"{path} is missing")
    return path


def in_onnx_runtime(model, path, feeds):
    session, results = onnxruntime.InferenceSession(path), []
    states = {name: np.zeros(shape, np.float32) for name, shape in model.states.items()}
    for feed in feeds:
        result, *following = session.run(None, feed | states)
        states = dict(zip(states, following, strict=True))
        results.append(result.ravel())
    return np.array(results)


@pytest.mark.parametrize("name", [pytest.param("silero", marks=pytest.mark.downloads), "gtcrn", "dtln1", "dtln2"])
def test_trained_models_over_a_stream(tmp_path, name):
    model = MODELS[name]
    path = file_of(model, tmp_path)
    feeds = [model.inputs(frame) for frame in models.voice(model.samples * 100, seed=0).reshape(100, -1)]
    (first, frame), *constants = feeds[0].items()
    to_c(path, "model", cpu="wasm", shapes={first: frame.shape, **model.states}, constants=dict(constants)).save(
        tmp_path
    )
    script = f"const frames = {[feed[first].ravel().tolist() for feed in feeds]};"
    script += """
        const model = await load();
        const [input, ...states] = Object.values(model.inputs), [output, ...following] = Object.values(model.outputs);
        give(frames.map((frame) => {
          input.set(frame);
          model.run();
          states.forEach((state, i) => state.set(following[i]));
          return [...output];
        }));
    """
    expected = in_onnx_runtime(model, path, feeds)
    np.testing.assert_allclose(in_node(tmp_path, script), expected, 0, models.TOLERANCE * max(1, abs(expected).max()))


RENDER = """async (sound) => {
    const context = new OfflineAudioContext(1, sound.length, 16000);
    const buffer = context.createBuffer(1, sound.length, 16000);
    buffer.copyToChannel(Float32Array.from(sound), 0);
    await context.audioWorklet.addModule("worklet.js");
    const code = await (await fetch("gtcrn.wasm")).arrayBuffer();
    const source = new AudioBufferSourceNode(context, { buffer });
    const node = new AudioWorkletNode(context, "denoiser", { processorOptions: { code } });
    source.connect(node).connect(context.destination);
    source.start();
    return [...(await context.startRendering()).getChannelData(0)];
}"""
BRIGHTNESS = """(id) => document.getElementById(id).getContext("2d").getImageData(0, 0, 375, 257).data
    .reduce((total, value, i) => total + (i % 4 ? 0 : value), 0)"""


@pytest.fixture
def page(tmp_path):
    """The example, served on this machine and open in Chromium."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    folder, path = shutil.copytree(ROOT / "examples/web", tmp_path / "web"), file_of(MODELS["gtcrn"], tmp_path)
    assert main(["export", str(path), "--name", "gtcrn", "--cpu", "wasm", "-o", str(folder)]) == 0
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream", "--disable-quic"]
    flags += ["--autoplay-policy=no-user-gesture-required"]
    with server, playwright.sync_playwright() as tools:
        page = tools.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}")
        yield page
        server.shutdown()


def test_the_example_page(page, tmp_path):
    sound = np.float32(models.voice(32_000, seed=0) + np.random.default_rng(0).normal(0, 0.02, 32_000))
    window = np.sin(np.pi * np.arange(512) / 512)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound, (256, 0)), 512)[::256]
    feeds = [{"mix": s.view(np.float32).reshape(1, 257, 1, 2)} for s in np.complex64(np.fft.rfft(frames * window))]
    spectra = in_onnx_runtime(MODELS["gtcrn"], file_of(MODELS["gtcrn"], tmp_path), feeds)
    cleaned = np.fft.irfft(spectra.view(np.complex64)) * window
    expected = (cleaned[:-2, 256:] + cleaned[1:-1, :256]).ravel()
    np.testing.assert_allclose(page.evaluate(RENDER, sound.tolist())[512:], expected, 0, 1e-5)

    with wave.open(str(tmp_path / "noisy.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.int16(sound.clip(-1, 1) * 32767))
    page.set_input_files("#file", tmp_path / "noisy.wav")
    page.wait_for_function(BRIGHTNESS, arg="before", polling=250)
    assert re.match(r"[\d.]+ ms for each 16 ms frame", page.inner_text("#status"))
    page.wait_for_selector("#stop:disabled")
    assert 0 < page.evaluate(BRIGHTNESS, "after") < 0.7 * page.evaluate(BRIGHTNESS, "before")

    page.reload()
    page.click("#microphone")
    page.wait_for_function(BRIGHTNESS, arg="before", polling=250)
    page.click("#stop")
