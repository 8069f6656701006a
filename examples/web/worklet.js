// Cuts the sound into overlapping frames, passes each spectrum through GTCRN, and adds the frames up again.

import { Model } from "./gtcrn.mjs";

const SIZE = 512;
const HOP = 256;
const BINS = SIZE / 2 + 1;
const CACHES = ["conv_cache", "tra_cache", "inter_cache"];
const table = (entry) => Float32Array.from({ length: SIZE }, (_, i) => entry(i));
const WINDOW = table((i) => Math.sin((Math.PI * i) / SIZE)); // the square root of Hann's
const COSINE = table((i) => Math.cos((2 * Math.PI * i) / SIZE));
const SINE = table((i) => Math.sin((2 * Math.PI * i) / SIZE));
const REVERSED = table((i) => parseInt([...(i + SIZE).toString(2).slice(1)].reverse().join(""), 2));

/** The Fourier transform, in place, of an input in bit-reversed order. */
function transform(real, imaginary) {
  for (let half = 1; half < SIZE; half *= 2) {
    for (let start = 0; start < SIZE; start += 2 * half) {
      for (let k = 0; k < half; k++) {
        const a = start + k;
        const b = a + half;
        const angle = (k * SIZE) / (2 * half);
        const x = real[b] * COSINE[angle] + imaginary[b] * SINE[angle];
        const y = imaginary[b] * COSINE[angle] - real[b] * SINE[angle];
        real[b] = real[a] - x;
        imaginary[b] = imaginary[a] - y;
        real[a] += x;
        imaginary[a] += y;
      }
    }
  }
}

function measure(spectrum, magnitudes) {
  for (let bin = 0; bin < BINS; bin++) magnitudes[bin] = Math.hypot(spectrum[2 * bin], spectrum[2 * bin + 1]);
}

class Denoiser extends AudioWorkletProcessor {
  heard = new Float32Array(SIZE);
  played = new Float32Array(SIZE);
  real = new Float32Array(SIZE);
  imaginary = new Float32Array(SIZE);
  report = { before: new Float32Array(BINS), after: new Float32Array(BINS) };
  position = 0;
  removesNoise = true;

  constructor({ processorOptions }) {
    super();
    this.model = new Model(new WebAssembly.Module(processorOptions.code));
    this.port.onmessage = (event) => (this.removesNoise = event.data);
  }

  process([[input]], [[output]]) {
    for (let i = 0; i < output.length; i++) {
      this.heard[SIZE - HOP + this.position] = input ? input[i] : 0;
      output[i] = this.played[this.position];
      if (++this.position === HOP) this.step();
    }
    return true;
  }

  step() {
    const { inputs, outputs } = this.model;
    this.analyse(inputs.mix);
    this.model.run();
    for (const name of CACHES) inputs[name].set(outputs[`${name}_out`]);
    this.synthesise(this.removesNoise ? outputs.enh : inputs.mix);
    this.position = 0;

    measure(inputs.mix, this.report.before);
    measure(outputs.enh, this.report.after);
    this.port.postMessage(this.report);
  }

  analyse(spectrum) {
    const { heard, real, imaginary } = this;
    for (let i = 0; i < SIZE; i++) real[REVERSED[i]] = heard[i] * WINDOW[i];
    transform(real, imaginary.fill(0));
    for (let bin = 0; bin < BINS; bin++) {
      spectrum[2 * bin] = real[bin];
      spectrum[2 * bin + 1] = imaginary[bin];
    }
    heard.copyWithin(0, HOP);
  }

  /** The inverse transform is the transform of the conjugate. */
  synthesise(spectrum) {
    const { played, real, imaginary } = this;
    for (let i = 0; i < SIZE; i++) {
      const bin = Math.min(i, SIZE - i);
      real[REVERSED[i]] = spectrum[2 * bin];
      imaginary[REVERSED[i]] = (i < BINS ? -1 : 1) * spectrum[2 * bin + 1];
    }
    transform(real, imaginary);
    played.copyWithin(0, HOP).fill(0, SIZE - HOP);
    for (let i = 0; i < SIZE; i++) played[i] += (real[i] * WINDOW[i]) / SIZE;
  }
}

registerProcessor("denoiser", Denoiser);
