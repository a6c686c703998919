// Runs a BERT-like encoder through onnxruntime-node, and knows nothing of onnxcc.
//
//   NODE_PATH=node_modules node embed.cjs MODEL RESULTS THREADS
//
// It makes two passes over padded batches and single queries, prints the times of the second, and
// saves the outputs.
const fs = require('node:fs');
const ort = require('onnxruntime-node');

const SHAPES = [[8, 128], [8, 57], ...Array.from({ length: 24 }, (_, i) => [1, 5 + 2 * i])];

function batch([rows, length]) {
  const tensor = (element) => {
    const at = (_, i) => BigInt(element(Math.floor(i / length), i % length));
    return new ort.Tensor(BigInt64Array.from({ length: rows * length }, at), [rows, length]);
  };
  return {
    input_ids: tensor((row, column) => 1000 + 911 * row + 37 * column),
    attention_mask: tensor((row, column) => column < length - 3 * row),
    token_type_ids: tensor(() => 0),
  };
}

async function main(model, results, threads) {
  const session = await ort.InferenceSession.create(model, { intraOpNumThreads: Number(threads) });
  const batches = SHAPES.map(batch);
  const pass = async () => {
    const outputs = [];
    for (const feeds of batches) outputs.push((await session.run(feeds))[session.outputNames[0]]);
    return outputs;
  };

  await pass();
  const [start, used] = [performance.now(), process.cpuUsage()];
  const outputs = await pass();
  const [wall, { user, system }] = [performance.now() - start, process.cpuUsage(used)];
  console.log(JSON.stringify({ wall: wall / 1e3, cpu: (user + system) / 1e6 }));
  fs.writeFileSync(results, Buffer.concat(outputs.map(({ data }) => Buffer.from(data.buffer))));
}

main(...process.argv.slice(2));
