"""Writes the files in this folder, each with Keras's own answer beside it. Run it under each older Keras:

python make.py keras224 keras             # Keras 2.2.4 on TensorFlow 1.14, Python 3.7
python make.py tf114 tensorflow.keras     # TensorFlow 1.14
python make.py tf213 tensorflow.keras     # TensorFlow 2.13
"""

import importlib
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import tensorflow as tf

label, keras = sys.argv[1], importlib.import_module(sys.argv[2])
layers, folder, rng = keras.layers, Path(tempfile.mkdtemp()), np.random.RandomState(0)
SEQUENCES = {"return_sequences": True}
x = rng.standard_normal((2, 5, 3)).astype(np.float32)
x[0, :2] = x[0, 4] = x[1, 2] = 0
np.save(folder / "x.npy", x)


def sequential(*parts):
    model = keras.Sequential([layers.InputLayer(input_shape=(None, 3)), *parts])
    model.set_weights([rng.uniform(-0.7, 0.7, w.shape) for w in model.get_weights()])
    return model


def save(name, model, judge=None):
    model.save(str(folder / f"{name}.h5"))
    model.save_weights(str(folder / f"{name}-weights.h5"))
    if label == "tf213":
        model.save(str(folder / f"{name}.keras"))
        model.save_weights(str(folder / f"{name}.weights.h5"))
    if judge:  # cuDNN needs a GPU, but Keras converts its weights for the plain layers
        judge.load_weights(str(folder / f"{name}-weights.h5"))
    np.save(folder / f"{name}.npy", (judge or model).predict(x))


save("lstm", sequential(layers.LSTM(4, **SEQUENCES)))
save("gru", sequential(layers.GRU(4, **SEQUENCES)))
save("cells", sequential(layers.RNN([layers.LSTMCell(4) for _ in range(3)], **SEQUENCES)))
save("both_ways", sequential(*(layers.Bidirectional(layers.LSTM(4, **SEQUENCES)) for _ in range(2))))
save("masked", sequential(layers.Masking(), *(layers.LSTM(4, **SEQUENCES) for _ in range(2))))
save("masked_both_ways", sequential(layers.Masking(), layers.Bidirectional(layers.LSTM(4, **SEQUENCES))))
if label == "tf213":
    model = sequential(layers.LSTM(4, **SEQUENCES))
    model.save(str(folder / "saved_model"), save_traces=False)
    (folder / "saved_model" / "saved_model.pb").rename(folder / "saved_model.pb")
else:
    plain = {"recurrent_activation": "sigmoid", **SEQUENCES}
    keras.backend.set_session(tf.Session(config=tf.ConfigProto(graph_options={"place_pruned_graph": True})))
    save(
        "cudnn_lstm",
        sequential(layers.Bidirectional(layers.CuDNNLSTM(4, **SEQUENCES))),
        sequential(layers.Bidirectional(layers.LSTM(4, **plain))),
    )
    save("cudnn_gru", sequential(layers.CuDNNGRU(4, **SEQUENCES)), sequential(layers.GRU(4, reset_after=True, **plain)))

with zipfile.ZipFile(Path(__file__).with_name(f"{label}.zip"), "w", zipfile.ZIP_LZMA) as archive:
    for path in sorted(filter(Path.is_file, folder.iterdir())):
        archive.write(path, path.name)
