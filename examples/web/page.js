// Plays a file or the microphone through the worklet, and draws what it reports.

const SAMPLE_RATE = 16000;
const FRAME_MILLISECONDS = 16;
const element = (id) => document.getElementById(id);
const say = (text) => (element("status").textContent = text);
let session = null;

/** Scrolls a spectrogram by one frame of magnitudes. */
function draw(canvas, magnitudes) {
  const context = canvas.getContext("2d", { alpha: false });
  const column = context.createImageData(1, magnitudes.length);
  magnitudes.forEach((magnitude, bin) => {
    const level = (20 * Math.log10(magnitude) + 50) / 80; // -50 to 30 dB
    const colour = [400 * level, 500 * (level - 0.45), level < 0.4 ? 380 * level : 270 - 300 * level, 255];
    column.data.set(colour, 4 * (magnitudes.length - 1 - bin));
  });
  context.drawImage(canvas, -1, 0);
  context.putImageData(column, canvas.width - 1, 0);
}

function show({ before, after }) {
  draw(element("before"), before);
  draw(element("after"), after);
}

/** A worklet has no clock fine enough, so a second copy of the model is timed here. */
async function showTime() {
  const model = await (await import("./gtcrn.mjs")).load();
  model.inputs.mix.set(model.inputs.mix.map(() => Math.random() - 0.5));
  let [frames, elapsed] = [0, 0];
  for (const start = performance.now(); elapsed < 200; elapsed = performance.now() - start) {
    model.run();
    frames++;
  }
  const share = (100 * elapsed) / frames / FRAME_MILLISECONDS;
  say(`${(elapsed / frames).toFixed(3)} ms for each ${FRAME_MILLISECONDS} ms frame: ${share.toFixed(1)}% of one core.`);
}

function stop() {
  session?.stream?.getTracks().forEach((track) => track.stop());
  session?.context.close();
  session = null;
  element("stop").disabled = true;
}

/** `open` makes the source of the sound. */
async function start(open) {
  stop();
  const own = (session = { context: new AudioContext({ sampleRate: SAMPLE_RATE }) });
  try {
    const response = await fetch("gtcrn.wasm");
    if (!response.ok) throw new Error("gtcrn.wasm is missing; export the model into this folder first.");
    await showTime();
    await own.context.audioWorklet.addModule("worklet.js");
    own.node = new AudioWorkletNode(own.context, "denoiser", {
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { code: await response.arrayBuffer() },
    });
    own.node.port.onmessage = (event) => show(event.data);
    own.node.port.postMessage(element("remove").checked);
    (await open(own)).connect(own.node).connect(own.context.destination);
    element("stop").disabled = false;
  } catch (error) {
    if (session === own) {
      say(error.message);
      stop();
    }
  }
  if (session !== own) own.stream?.getTracks().forEach((track) => track.stop());
}

async function openFile(own) {
  const buffer = await own.context.decodeAudioData(await element("file").files[0].arrayBuffer());
  const source = new AudioBufferSourceNode(own.context, { buffer });
  source.onended = () => session === own && stop();
  source.start();
  return source;
}

async function openMicrophone(own) {
  const audio = { noiseSuppression: false, echoCancellation: false, autoGainControl: false };
  own.stream = await navigator.mediaDevices.getUserMedia({ audio });
  return own.context.createMediaStreamSource(own.stream);
}

element("file").onchange = (event) => event.target.files.length && start(openFile);
element("microphone").onclick = () => start(openMicrophone);
element("stop").onclick = stop;
element("remove").onchange = (event) => session?.node?.port.postMessage(event.target.checked);
