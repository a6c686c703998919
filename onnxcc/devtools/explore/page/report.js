// Unpacks what `report.py` gathered, links its parts to each other, and follows those links.

async function readReport() {
  const bytes = Uint8Array.from(atob(byId("report").textContent), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const report = await new Response(stream).json();
  const { steps, nodes } = report;
  nodes.forEach((node, number) => Object.assign(node, { number, steps: [] }));
  steps.forEach((step, number) => {
    step.number = number;
    step.nodes = step.nodes.map((place) => nodes[place]);
    step.provider = step.kind === "kernel" ? report.partitions[step.partition] : "host";
    for (const node of step.nodes) node.steps.push(step);
  });
  addCosts(report);
  const named = (kind) => grouped(steps, (step) => (step.kind === kind ? [step.name] : []));
  report.ports = { input: named("input"), output: named("output") };
  report.readers = grouped(nodes, (node) => node.inputs);
  report.writers = grouped(nodes, (node) => [...node.outputs, ...node.arguments]);
  return report;
}

/** Sums the costs by step and by kernel. A step may run several kernels, and steps share them. */
function addCosts(report) {
  const costs = slowestFirst(report.profile?.costs ?? [], (cost) => cost.seconds);
  const total = (some, field) => sum(some.map((cost) => cost[field]));
  const byStep = grouped(costs, (cost) => [cost.step]);
  for (const step of report.steps) {
    step.costs = byStep.get(step.number) ?? [];
    if (!step.costs.length) continue;
    const sums = ["seconds", "operations", "bytes"].map((name) => [name, total(step.costs, name)]);
    step.cost = { ...Object.fromEntries(sums), runs: step.costs[0].runs };
  }
  const byKernel = grouped(costs, (cost) => [cost.kernel]);
  report.kernels = new Map();
  for (const [name, users] of grouped(report.steps, (step) => step.kernels)) {
    const own = byKernel.get(name) ?? [];
    const steps = own.length ? own.map((cost) => report.steps[cost.step]) : users;
    report.kernels.set(name, { name, steps, seconds: total(own, "seconds") });
  }
  const ran = [...byKernel.keys()].map((name) => report.kernels.get(name));
  report.slowest = slowestFirst(ran, (kernel) => kernel.seconds);
  const timed = report.steps.filter((step) => step.cost?.seconds > 0);
  report.timed = slowestFirst(timed, (step) => step.cost.seconds);
  report.seconds = total(costs, "seconds");
}

/** Every share on the page is of the time in all kernels, and stands beside its time. */
const timeAndShare = (report, seconds) =>
  `${duration(seconds)} · ${percent(seconds / (report.seconds || 1))}`;

const mainKernel = ({ kernels }, step) => kernels.get(step.costs[0]?.kernel ?? step.kernels[0]);

/** A node with no code of its own is shown with the nearest step after it, or else before it. */
function atNode({ readers, writers, steps }, node, tensor) {
  for (const [side, links] of [
    ["outputs", readers],
    ["inputs", writers],
  ]) {
    const reached = new Set([node]);
    for (const each of reached) {
      // A node's last kernel gives its result. Those before it only prepare.
      const step = each.steps.findLast((s) => s.kind === "kernel") ?? each.steps.at(-1);
      if (step) return { step, node, tensor };
      for (const name of each[side]) links.get(name)?.forEach((next) => reached.add(next));
    }
  }
  return { step: steps.at(-1), node, tensor };
}

function atPort(report, kind, tensor) {
  const step = report.ports[kind].get(tensor)?.[0];
  return step && { step };
}

/** Where a tensor comes from. Subgraphs may use one name, so the nearest before `reader` counts. */
function producerOf(report, tensor, reader) {
  const writers = report.writers.get(tensor) ?? [];
  const node = writers.findLast((each) => each.number < reader?.number) ?? writers[0];
  return node ? atNode(report, node, tensor) : atPort(report, "input", tensor);
}

function readerOf(report, tensor, writer) {
  const readers = report.readers.get(tensor) ?? [];
  const node = readers.find((each) => each.number > writer?.number) ?? readers[0];
  return node ? atNode(report, node, tensor) : atPort(report, "output", tensor);
}
