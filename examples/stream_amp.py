"""Exports an LSTM the size of a guitar amplifier model, and streams a tone through it from stream_amp.c."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import tilestep as ts
from tilestep.export import to_c

HIDDEN, LAYERS, BLOCK, RATE = 18, 3, 64, 48_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=60, help="of audio (default: %(default)s)")
parser.add_argument("--cpu", default="native", help="to compile for; this machine must be able to run it")
args = parser.parse_args()

# Random weights take as long as trained ones. For a model of your own: ts.LSTM.load("amp.safetensors").
rng, weights = np.random.default_rng(0), {}
for layer in range(LAYERS):
    widths = {"weight_ih": (HIDDEN if layer else 1,), "weight_hh": (HIDDEN,), "bias_ih": (), "bias_hh": ()}
    weights |= {f"{name}_l{layer}": rng.uniform(-0.3, 0.3, (4 * HIDDEN, *width)) for name, width in widths.items()}
amp = ts.LSTM.from_weights(weights, dtype=np.float32)
audio = np.sin(2 * np.pi * 110 / RATE * np.arange(int(args.seconds * RATE))).astype(np.float32)

with tempfile.TemporaryDirectory() as folder:
    _, object_file = to_c(amp, "amp", cpu=args.cpu, max_sizes={"steps": BLOCK}).save(folder)
    program, dry, wet = (Path(folder, name) for name in ("stream_amp", "dry", "wet"))
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-I", folder, source, object_file, "-o", program], check=True)
    audio.tofile(dry)
    subprocess.run([program, dry, wet], check=True)
    streamed = np.fromfile(wet, np.float32).reshape(-1, HIDDEN)

whole, _ = amp(audio[:, None])
np.testing.assert_allclose(streamed, whole, rtol=0, atol=1e-5)
print("the blocks from C match one call from Python")
