// Uses onnxruntime-node on the models in the current folder, and prints what each case gives as JSON.
const fs = require('node:fs');
const { once } = require('node:events');
const { Worker, isMainThread, parentPort, workerData } = require('node:worker_threads');
const { InferenceSession, Tensor } = require('onnxruntime-node');

const ARRAYS = {
  float32: Float32Array.of(1.5, -0, Infinity),
  float64: Float64Array.of(1e300, -2.5, NaN),
  float16: Uint16Array.of(0x3c00, 0xc100, 0x7bff),
  int8: Int8Array.of(-128, 0, 127),
  uint8: Uint8Array.of(0, 7, 255),
  int16: Int16Array.of(-32768, 1, 32767),
  uint16: Uint16Array.of(0, 1, 65535),
  int32: Int32Array.of(-(2 ** 31), 1, 2 ** 31 - 1),
  uint32: Uint32Array.of(0, 1, 2 ** 32 - 1),
  int64: BigInt64Array.of(-(2n ** 63n), 1n, 2n ** 63n - 1n),
  uint64: BigUint64Array.of(0n, 1n, 2n ** 64n - 1n),
  bool: Uint8Array.of(1, 0, 0),
  string: ['', 'naïve 🙂', 'two words'],
};

const open = (name, options) => InferenceSession.create(`${name}.onnx`, options);
const rows = (count, start = 0) =>
  new Tensor(Float32Array.from({ length: 4 * count }, (_, i) => start + i - 5), [count, 4]);
const plain = ({ type, dims, data }) => ({ type, dims, data: Array.from(data, String) });
const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value, key)]));
const run = async (session, ...rest) => mapValues(await (await session).run(...rest), plain);
const failure = (promise) => promise.then(() => null, (error) => error.message);

async function manyRuns(start) {
  const session = await open('layer');
  const runs = Array.from({ length: 50 }, (_, i) => run(session, { x: rows(i % 7, start + i) }));
  const results = await Promise.all(runs);
  await session.release();
  return results;
}

const CASES = {
  path: () => run(open('layer'), { x: rows(3) }),
  buffer: () => run(InferenceSession.create(fs.readFileSync('layer.onnx')), { x: rows(3) }),
  part_of_a_buffer() {
    const model = fs.readFileSync('layer.onnx');
    const { buffer } = Uint8Array.from([1, 2, 3, ...model, 4]);
    return run(InferenceSession.create(buffer, 3, model.length), { x: rows(1) });
  },
  async metadata() {
    const sessions = await Promise.all(['layer', 'types', 'sequence'].map((name) => open(name)));
    return sessions.map((session) => [session.inputMetadata, session.outputMetadata]);
  },
  types: () => run(open('types'), mapValues(ARRAYS, (data, type) => new Tensor(type, data))),
  empty: () =>
    run(open('types'), mapValues(ARRAYS, (data, type) => new Tensor(type, data.slice(0, 0)))),
  chosen_fetches: () => run(open('layer'), { x: rows(2) }, ['total']),
  async preallocated_fetches() {
    const y = new Tensor(new Float32Array(6).fill(-1), [2, 3]);
    return [await run(open('layer'), { x: rows(2) }, { y, total: null }), plain(y)];
  },
  async outputs_outlive_their_session() {
    const session = await open('layer');
    const outputs = await session.run({ x: rows(2) });
    await session.run({ x: rows(2, 100) });
    await session.release();
    return mapValues(outputs, plain);
  },
  external_file: () => run(open('external'), { x: rows(2) }),
  async external_data() {
    const [model, data] = ['external.onnx', 'weights.bin'].map((name) => fs.readFileSync(name));
    const given = (data) => {
      const options = { externalData: [{ path: 'weights.bin', data: Uint8Array.from(data) }] };
      return run(InferenceSession.create(model, options), { x: rows(2) });
    };
    return [await given(data), await given(Buffer.concat([data.subarray(4), data.subarray(0, 4)]))];
  },
  async options() {
    const session = await open('layer', {
      executionProviders: [{ name: 'cpu', useArena: false }],
      executionMode: 'parallel',
      intraOpNumThreads: 3,
      interOpNumThreads: 2,
      graphOptimizationLevel: 'basic',
      enableCpuMemArena: false,
      enableMemPattern: false,
      freeDimensionOverrides: { n: 2 },
      logId: 'layer',
      logSeverityLevel: 3,
      extra: { session: { intra_op: { allow_spinning: '0' } } },
    });
    const options = { tag: 'first', logSeverityLevel: 3 };
    return [session.inputMetadata, await run(session, { x: rows(2) }, options)];
  },
  async optimized_model() {
    await open('layer', { optimizedModelFilePath: 'saved.onnx', graphOptimizationLevel: 'basic' });
    return run(open('saved'), { x: rows(2) });
  },
  concurrent_runs: () => Promise.all([0, 100].map(manyRuns)),
  async workers() {
    const workers = [0, 100, 200].map((start) => new Worker(__filename, { workerData: start }));
    return Promise.all(workers.map(async (worker) => (await once(worker, 'message'))[0]));
  },
  async profiling() {
    const session = await open('layer', { enableProfiling: true, profileFilePrefix: 'trace' });
    const outputs = await run(session, { x: rows(2) });
    session.endProfiling();
    const [trace] = fs.readdirSync('.').filter((name) => name.startsWith('trace'));
    const events = JSON.parse(fs.readFileSync(trace));
    const count = (test) => events.filter(test).length;
    return [outputs, count((e) => e.name == 'model_run'), count((e) => e.cat == 'Node') > 0];
  },
  async errors() {
    const session = await open('layer');
    const wrong = (...rest) => failure(run(session, ...rest));
    return {
      missing_file: await failure(open('absent')),
      no_model: await failure(InferenceSession.create(Buffer.from('not a model'))),
      unknown_operator: await failure(open('unknown')),
      missing_data: await failure(open('moved/external')),
      provider: await failure(open('layer', { executionProviders: ['cuda'] })),
      type: await wrong({ x: new Tensor(new Int32Array(4), [1, 4]) }),
      rank: await wrong({ x: new Tensor(new Float32Array(4)) }),
      size: await wrong({ x: new Tensor(new Float32Array(5), [1, 5]) }),
      fetch: await wrong({ x: rows(2) }, { y: new Tensor(new Float32Array(3), [1, 3]) }),
      after_errors: await wrong({ x: rows(2) }),
    };
  },
};

async function main() {
  const results = {};
  for (const [name, work] of Object.entries(CASES))
    results[name] = await work().catch((error) => ({ failed: error.message }));
  const maps = fs.readFileSync('/proc/self/maps', 'utf8');
  console.log(JSON.stringify({ ...results, maps }));
}

if (isMainThread) main();
else manyRuns(workerData).then((results) => parentPort.postMessage(results));
