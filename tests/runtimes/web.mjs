// Runs one file in ONNX Runtime Web, for consumers.py: node web.mjs LIBRARY_FOLDER FILE
// Each line that it reads holds the inputs of a call, and each line that it writes the outputs.
import fs from "fs";
import readline from "readline";

const [folder, path] = process.argv.slice(2);
const ort = await import(`${folder}/ort.mjs`);
if (fs.existsSync(`${folder}/ort.wasm`)) ort.env.wasm.wasmBinary = fs.readFileSync(`${folder}/ort.wasm`);
const session = await ort.InferenceSession.create(fs.readFileSync(path), { logSeverityLevel: 4 });
const ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: Uint16Array,
  int32: Int32Array, int64: BigInt64Array, uint8: Uint8Array, bool: Uint8Array,
};

const decode = ([type, dims, text]) =>
  new ort.Tensor(type, new ARRAYS[type](new Uint8Array(Buffer.from(text, "base64")).buffer), dims);
const encode = ({ type, dims, data }) =>
  [type, dims, Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64")];

for await (const line of readline.createInterface({ input: process.stdin })) {
  const feeds = Object.entries(JSON.parse(line)).map(([name, x]) => [name, decode(x)]);
  const answer = await session.run(Object.fromEntries(feeds)).then(
    (results) => session.outputNames.map((name) => encode(results[name])),
    (error) => `${error}`,
  );
  console.log(JSON.stringify(answer));
}
process.exit(0);
