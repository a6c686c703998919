// What the views share. All text reaches the page through `append`, so none of it becomes markup.

const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (text) => html("p", { class: "note" }, text);
const facts = (pairs) =>
  pairs.map(([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", { title: value }, value)),
  );

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const shorten = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

function grouped(items, keysOf) {
  const groups = new Map();
  for (const item of items) {
    for (const key of keysOf(item)) {
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(item);
    }
  }
  return groups;
}

const rounded = (number) => String(Number(number.toPrecision(3)));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
function scaled(number, units) {
  const power = Math.min(Math.max(Math.floor(Math.log10(number) / 3), 0), units.length - 1);
  return `${rounded(number / 1000 ** power)} ${units[power]}`;
}
const duration = (seconds) => scaled(seconds * 1e9, ["ns", "µs", "ms", "s"]);
const byteSize = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);

/** Unpacks what `report.py` gathered, and links its parts to each other. */
async function readReport() {
  const bytes = Uint8Array.from(atob(byId("report").textContent), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const report = await new Response(stream).json();
  const { steps, nodes, profile } = report;
  for (const node of nodes) node.steps = [];
  steps.forEach((step, number) => {
    step.number = number;
    step.nodes = step.nodes.map((place) => nodes[place]);
    step.cost = profile?.costs[number];
    step.provider = step.kind === "kernel" ? report.partitions[step.partition] : "host";
    const operators = [...new Set(step.nodes.map((node) => node.operator))].join(" + ");
    step.label = step.name ? `${step.kind} ${step.name}` : operators || step.kind;
    for (const node of step.nodes) node.steps.push(step);
  });
  report.timed = steps.filter((step) => step.cost?.seconds > 0);
  report.timed.sort((a, b) => b.cost.seconds - a.cost.seconds);
  report.seconds = sum(report.timed.map((step) => step.cost.seconds));
  report.byKernel = grouped(steps, (step) => step.kernels.slice(0, 1));
  report.readers = grouped(nodes, (node) => node.inputs);
  report.writers = grouped(nodes, (node) => node.outputs);
  return report;
}

function tooltip(step) {
  const time = step.cost ? [duration(step.cost.seconds)] : [];
  return svg("title", {}, [step.label, step.type, ...step.kernels, ...time].join("\n"));
}
