// Runs the models that cases.py wrote in onnxruntime-web's WebAssembly backend, and compares the results.
// Usage: node web.mjs FOLDER, where FOLDER also holds node_modules.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const folder = resolve(process.argv[2]);
const ort = createRequire(`${folder}/`)("onnxruntime-web");
ort.env.wasm.numThreads = 1;

const ARRAYS = {
  bool: Uint8Array,
  uint8: Uint8Array,
  int64: BigInt64Array,
  float32: Float32Array,
  float64: Float64Array,
};

function tensor({ type, dims, hex }) {
  return new ort.Tensor(type, new ARRAYS[type](Uint8Array.from(Buffer.from(hex, "hex")).buffer), dims);
}

const cases = JSON.parse(readFileSync(`${folder}/cases.json`, "utf8"));
assert.ok(cases.length > 0);
for (const { name, inputs, outputs, tolerance } of cases) {
  const session = await ort.InferenceSession.create(readFileSync(`${folder}/${name}.onnx`));
  const feeds = Object.fromEntries(Object.entries(inputs).map(([key, value]) => [key, tensor(value)]));
  const [results, again] = [await session.run(feeds), await session.run(feeds)];
  for (const [key, stored] of Object.entries(outputs)) {
    if (stored.texts) {
      assert.deepEqual(results[key].data, stored.texts, `${name}: ${key}`);
      continue;
    }
    const [got, wanted] = [results[key], tensor(stored)];
    assert.deepEqual(got.dims, wanted.dims, `${name}: the shape of ${key}`);
    if (tolerance === null) {
      assert.ok(got.data.every(Number.isFinite), `${name}: ${key} is not finite`);
      assert.notDeepEqual(got.data, again[key].data, `${name}: ${key} is the same on two runs`);
      continue;
    }
    got.data.forEach((value, index) => {
      const error = Math.abs(Number(value) - Number(wanted.data[index]));
      assert.ok(error <= tolerance, `${name}: ${key}[${index}] is ${value}, not ${wanted.data[index]}`);
    });
  }
  console.log(`${name}: passed on onnxruntime-web ${ort.env.versions.web}`);
}
