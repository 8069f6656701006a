"""Runs pyannote's speaker segmentation model on speech: first its four LSTM layers as a `ts.LSTM`, then all of it.

    python examples/pyannote.py [speech.wav]

It needs the `onnx` extra, `huggingface_hub` to download the model (6 MB), and espeak-ng if no WAV file is named.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import tilestep as ts
from tilestep.bench.onnx_calls import import_runtime, onnxruntime_session
from tilestep.bench.peers import thread_counts
from tilestep.bench.race import median_time, relative_error, settle

RATE = 16000
TOLERANCE = 1e-4
SENTENCE = (
    "The ferry leaves the harbour at a quarter past six. If the fog has not lifted by then, "
    "we shall take the slow road over the hills, and be there in time for supper."
)


def read_wav(path: Path) -> np.ndarray:
    """Mono, at the model's rate."""
    with wave.open(str(path)) as file:
        width, channels, rate = file.getsampwidth(), file.getnchannels(), file.getframerate()
        data = np.frombuffer(file.readframes(file.getnframes()), np.uint8).reshape(-1, width)
    if len(data) < channels * rate // 4:
        raise ValueError("it is shorter than a quarter of a second")
    # Samples of one byte are unsigned. Of wider ones, the two highest bytes are enough.
    samples = data / 128 - 1 if width == 1 else data[:, -2:].copy().view("<i2") / 32768
    mono = samples.reshape(-1, channels).mean(axis=1)
    count = len(mono) * RATE // rate
    return (np.fft.irfft(np.fft.rfft(mono), count) * count / len(mono)).astype(np.float32)


def synthesise() -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["espeak-ng", "-w", Path(folder, "speech.wav"), SENTENCE], check=True)
        return read_wav(Path(folder, "speech.wav"))


def compare(title: str, ours: Callable[[], np.ndarray], model: bytes, feed: dict, seconds: float) -> bool:
    """Prints our time beside that of ONNX Runtime at its best thread count, and says whether the answers agree."""

    def timed(call: Callable[[], object]) -> float:
        settle()
        return median_time(call, seconds)

    sessions = [onnxruntime_session(model, threads) for threads in thread_counts(ts.get_num_threads())]
    error = relative_error([ours()], sessions[0].run(None, feed))
    before, after = min(timed(partial(session.run, None, feed)) for session in sessions), timed(ours)
    print(
        f"{title}: ONNX Runtime {before * 1e3:.2f} ms, tilestep {after * 1e3:.2f} ms ({before / after:.2f}x), "
        f"relative difference {error:.0e}"
    )
    return error < TOLERANCE


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wav", nargs="?", type=Path, help="a PCM WAV file (default: a sentence spoken by espeak-ng)")
    parser.add_argument("--budget", type=float, default=0.5, help="seconds for each timing (default: %(default)s)")
    args = parser.parse_args(argv)
    if not args.wav and not shutil.which("espeak-ng"):
        parser.error("name a WAV file, or install espeak-ng")
    try:
        speech = read_wav(args.wav) if args.wav else synthesise()
    except (OSError, EOFError, ValueError, wave.Error) as error:
        parser.error(f"cannot read {args.wav} as a PCM WAV file: {str(error) or 'it ends too soon'}")

    import_runtime("onnxruntime")  # with its telemetry off
    from tilestep.onnx import InferenceSession

    path = hf_hub_download("onnx-community/pyannote-segmentation-3.0", "onnx/model.onnx")
    model, feed = onnx.shape_inference.infer_shapes(onnx.load(path)), {"input_values": speech[None, None]}
    whole = model.SerializeToString()

    # The values on either side of the LSTM layers: [batch, features, frames], and [frames, batch, 2 * hidden].
    first, last = "/sincnet/LeakyRelu_2_output_0", "/lstm/Reshape_3_output_0"
    layers = onnx.utils.Extractor(model).extract_model([first], [last]).SerializeToString()
    model.graph.output.append(onnx.ValueInfoProto(name=first))
    (features,) = onnxruntime_session(model.SerializeToString(), 1).run([first], feed)

    lstm, x = ts.LSTM.load(path), features.transpose(2, 0, 1)
    print(f"{len(speech) / RATE:.1f} s of speech, {len(x)} frames, {ts.get_num_threads()} thread(s)\n{lstm}")
    right = compare("LSTM layers", lambda: lstm(x)[0], layers, {first: features}, args.budget)

    session = InferenceSession(path)
    right &= compare("whole model", lambda: session.run(None, feed)[0], whole, feed, args.budget)
    speaking = session.run(None, feed)[0].argmax(axis=-1) > 0  # class 0 is silence
    print(f"Someone is speaking in {speaking.mean():.0%} of the frames.")
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
