// Times exports beside onnxruntime-web, in turns. Each NAME.onnx lies beside the NAME.mjs that was exported from it.
//
//     npm install onnxruntime-web
//     node benchmark.mjs [--threads N] NAME...

import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { parseArgs } from "node:util";
import * as ort from "onnxruntime-web";

// Silero VAD's file leaves these open. Export it with the same values.
const SHAPES = { input: [1, 576], state: [2, 1, 128] };
const CONSTANTS = { sr: new ort.Tensor("int64", [16000n], []) };

async function timeCalls(call, times) {
  for (let start = performance.now(), end = start + 200; start < end; start = performance.now()) {
    await call();
    times.push(1000 * (performance.now() - start));
  }
}

const { values, positionals } = parseArgs({ options: { threads: { type: "string" } }, allowPositionals: true });
ort.env.wasm.numThreads = Number(values.threads ?? 1);
let product = 1;
for (const name of positionals) {
  const model = await (await import(pathToFileURL(`${name}.mjs`))).load();
  const session = await ort.InferenceSession.create(readFileSync(`${name}.onnx`), { logSeverityLevel: 3 });
  const feed = {};
  for (const { name, shape } of session.inputMetadata) {
    const data = model.inputs[name]?.map(() => (Math.random() - 0.5) / 5);
    feed[name] = CONSTANTS[name] ?? new ort.Tensor("float32", data, SHAPES[name] ?? shape);
  }
  const run = () => {
    for (const name in model.inputs) model.inputs[name].set(feed[name].data);
    model.run();
  };
  const times = [[], []];
  for (let round = 0; round < 5; round++) {
    const isWarm = round >= 2;
    await timeCalls(run, isWarm ? times[0] : []);
    await timeCalls(() => session.run(feed), isWarm ? times[1] : []);
  }
  const expected = await session.run(feed);
  const errors = Object.values(model.outputs).map((output, k) =>
    output.reduce((most, value, i) => Math.max(most, Math.abs(value - expected[session.outputNames[k]].data[i])), 0),
  );
  const [ours, theirs] = times.map((each) => each.sort((a, b) => a - b)[each.length >> 1]);
  product *= theirs / ours;
  console.log(
    `${name}: ${ours.toFixed(1)} us against ${theirs.toFixed(1)} us, ${(theirs / ours).toFixed(1)}x; ` +
      `outputs within ${Math.max(...errors).toExponential(0)}`,
  );
}
console.log(`geometric mean: ${(product ** (1 / positionals.length)).toFixed(1)}x`);
