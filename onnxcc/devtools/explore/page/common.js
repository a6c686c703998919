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
  pairs.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));
const joined = (items, separator) => items.flatMap((item, n) => (n ? [separator, item] : [item]));
/** A name that may wrap after its punctuation. */
const breakable = (name) =>
  name.split(/(?<=[/.:])/).flatMap((part, n) => (n ? [html("wbr"), part] : [part]));

/** A choice is a step, and perhaps a node, a tensor and a kernel to mark in it. */
function fieldsOf({ step, node, tensor, kernel }) {
  const fields = { step: step.number, node: node?.number, tensor, kernel: kernel?.name };
  return Object.entries(fields).filter(([, value]) => value !== undefined);
}
/** The attributes by which a click on an element makes a choice. */
const choosing = (choice) =>
  Object.fromEntries(fieldsOf(choice).map(([name, value]) => [`data-${name}`, value]));
const link = (choice, ...children) =>
  html("button", { class: "link", ...choosing(choice) }, ...children);

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const slowestFirst = (items, secondsOf) => items.sort((a, b) => secondsOf(b) - secondsOf(a));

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

const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const rounded = (number) => String(Number(number.toPrecision(3)));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
function scaled(number, units) {
  const digits = Math.log10(Number(rounded(number)));
  const power = Math.min(Math.max(Math.floor(digits / 3), 0), units.length - 1);
  return `${rounded(number / 1000 ** power)} ${units[power]}`;
}
const duration = (seconds) => scaled(seconds * 1e9, ["ns", "µs", "ms", "s"]);
const byteSize = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);

function tooltip(step) {
  const time = step.cost ? [duration(step.cost.seconds)] : [];
  const lines = [`step ${step.number}: ${step.label}`, step.type, ...step.kernels, ...time];
  return svg("title", {}, lines.join("\n"));
}
