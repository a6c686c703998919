// The peak of memory on each device: where it occurs, and which tensors are alive then.

const placeOf = (device) => (device === "cuda" ? "on the GPU" : "on the CPU");

function bufferRow(report, { tensors, purpose, type, bytes, exact, first }) {
  const writer = { step: report.steps[first] };
  const names = tensors.map((name) => link(producerOf(report, name) ?? writer, breakable(name)));
  const title = purpose ? link(writer, breakable(`temporary: ${purpose}`)) : joined(names, ", ");
  return html(
    "tr",
    {},
    html("td", {}, title, " ", html("small", {}, type)),
    html("td", {}, `${exact ? "" : "about "}${count(bytes)} B`),
  );
}

function aliveTable(report, { buffers, alive }, { number }) {
  const held = buffers.filter(({ first, last }) => first <= number && number <= last);
  const rows = held.sort((a, b) => b.bytes - a.bytes).map((buffer) => bufferRow(report, buffer));
  const total = [html("td", {}, "Total"), html("td", {}, `${count(alive[number])} B`)];
  return html("table", {}, html("tbody", {}, rows), html("tfoot", {}, html("tr", {}, total)));
}

/** For the view of one step: the tensors that are alive while it runs. */
function aliveDuring(report, step) {
  const used = report.memory.filter(({ alive }) => step.reached && alive[step.number]);
  return used.map((use) => {
    const title = `Alive ${placeOf(use.device)}: ${byteSize(use.alive[step.number])}`;
    const table = aliveTable(report, use, step);
    return html("details", { class: "node" }, html("summary", {}, title), table);
  });
}

function deviceSection(report, use) {
  const { device, buffers, alive, peak, slots } = use;
  const step = report.steps[peak];
  const isExact = buffers.every((buffer) => buffer.exact);
  const size = (bytes) => `${isExact ? "" : "about "}${byteSize(bytes)}`;
  const name = [mainKernel(report, step)?.name, `(${step.label})`].filter(Boolean).join(" ");
  const remarks = [
    `For all steps, the workspace takes ${size(sum(slots))} in ${counted(slots.length, "slot")}.`,
    sum(slots) > alive[peak] ? "That is more, as a slot keeps the size of its largest tensor." : "",
    isExact ? "" : `A size that only a run can tell counts as ${report.typical_size}.`,
  ];
  const where = `${placeOf(device)}, at step ${peak}: `;
  const headline = [html("b", {}, `Peak ${size(alive[peak])}`), " ", where, link({ step }, name)];
  return html(
    "div",
    { class: `device ${device}` },
    html("p", { class: "peak" }, headline),
    aliveTable(report, use, step),
    html("p", {}, html("small", {}, remarks.join(" "))),
    html("div", { class: "chart" }),
  );
}

function leftOut({ steps, weight_bytes }) {
  const ports = (kind) => byteSize(sum(steps.filter((s) => s.kind === kind).map((s) => s.bytes)));
  return `without weights (${byteSize(weight_bytes)}), inputs (${ports("input")}),
    outputs (${ports("output")}) and kernels' scratch`;
}

/** The bytes alive at each step. A click chooses the step under it. */
function memoryChart(element, { alive, peak }, chooseStep) {
  const [top, unit] = byteSize(alive[peak]).split(" ");
  const { x, y, add, xTick, yTick } = plot(element, "step", `${unit} alive`);
  for (const part of [0, 0.5, 1]) yTick(part, rounded(part * top));
  const middle = (number) => (number + 0.5) / alive.length;
  const stride = 10 ** Math.floor(Math.log10(alive.length)) * (/^[5-9]/.test(alive.length) ? 2 : 1);
  for (let number = 0; number < alive.length; number += stride) xTick(middle(number), number);
  const stairs = alive.map((bytes, n) => `V${y(bytes / alive[peak])}H${x((n + 1) / alive.length)}`);
  const cursor = svg("line", { class: "cursor", y1: y(0), y2: y(1) });
  add(
    svg("path", { class: "alive", d: `M${x(0)},${y(0)}${stairs.join("")}V${y(0)}Z` }),
    cursor,
    svg("circle", { class: "summit", cx: x(middle(peak)), cy: y(1), r: 3 }),
  );
  element.onclick = ({ clientX }) => {
    const part = (clientX - element.getBoundingClientRect().left - x(0)) / (x(1) - x(0));
    chooseStep(Math.floor(part * alive.length));
  };
  return ({ step }) => fill(cursor, { x1: x(middle(step.number)), x2: x(middle(step.number)) }, []);
}

/** Writes the tables, and gives the function that draws the charts at their present size. */
function memoryView(report, chooseStep) {
  const sections = report.memory.map((use) => deviceSection(report, use));
  const nothing = sections.length ? [] : [note("The model stores no intermediate tensor.")];
  byId("left-out").textContent = leftOut(report);
  byId("memory").replaceChildren(...sections, ...nothing);
  return () =>
    sections.map((section, n) => memoryChart(section.lastChild, report.memory[n], chooseStep));
}
