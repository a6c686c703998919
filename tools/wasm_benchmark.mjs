// The half of wasm_benchmark.py that runs in Node. It reads the feeds from standard input.

import { existsSync, readFileSync } from "node:fs";
import { basename } from "node:path";

import { load } from "onnxcc";
import * as ort from "onnxruntime-web";

const WARM_UP_MS = 2000; // V8 optimises a function only after it has run for a while
const TURN_MS = 150;
const ROUNDS = 15;

const [title, source, module] = process.argv.slice(2);
const peerFeeds = {}, feeds = {};
for (const [name, { type, shape, values }] of Object.entries(JSON.parse(readFileSync(0)))) {
  peerFeeds[name] = new ort.Tensor(type, values, shape);
  feeds[name] = { data: peerFeeds[name].data, shape };
}

ort.env.wasm.numThreads = 1;
const externalData = [`${source}.data`]
  .filter(existsSync)
  .map((path) => ({ path: basename(path), data: readFileSync(path) }));
const session = await ort.InferenceSession.create(readFileSync(source), { externalData });
const model = await load(module);
const runtimes = [() => model.run(feeds), () => session.run(peerFeeds)];

/** The CPU time of one run, in milliseconds. */
async function turn(run, duration) {
  const start = process.cpuUsage();
  for (let runs = 1; ; runs++) {
    await run();
    const { user, system } = process.cpuUsage(start);
    if (user + system >= 1000 * duration) return (user + system) / 1000 / runs;
  }
}

function relativeError(got, expected) {
  let difference = 0, size = 0;
  for (let i = 0; i < expected.length; i++) {
    difference += Number(got[i] - expected[i]) ** 2;
    size += Number(expected[i]) ** 2;
  }
  return difference && Math.sqrt(difference / size);
}

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

for (const run of runtimes) await turn(run, WARM_UP_MS);
const rounds = [];
while (rounds.length < ROUNDS) {
  rounds.push([await turn(runtimes[0], TURN_MS), await turn(runtimes[1], TURN_MS)]);
}
const got = runtimes[0](), expected = await runtimes[1]();
const errors = model.outputs.map(({ name }) => relativeError(got[name].data, expected[name].data));
const [ours, theirs] = [0, 1].map((runtime) => median(rounds.map((times) => times[runtime])));
console.log(
  `${title}: onnxcc ${ours.toFixed(1)} ms, onnxruntime-web ${theirs.toFixed(1)} ms,`,
  `speed-up ${median(rounds.map(([own, peer]) => peer / own)).toFixed(2)},`,
  `error ${Math.max(...errors).toExponential(0)}`,
);
