// The slowest kernels, the roofline and the memory plan.

const MARGIN = { left: 54, right: 14, top: 8, bottom: 34 };

function explain(id, text) {
  byId(id).replaceChildren(note(text));
  return () => {};
}

/** An empty plot that fills an element. `x` and `y` take a fraction of their axis. */
function plot(id, xTitle, yTitle) {
  const { clientWidth: width, clientHeight: height } = byId(id);
  const x = (part) => MARGIN.left + part * (width - MARGIN.left - MARGIN.right);
  const y = (part) => MARGIN.top + (1 - part) * (height - MARGIN.top - MARGIN.bottom);
  const picture = svg("svg", { width, height });
  const add = (...elements) => fill(picture, {}, elements);
  const label = (text, anchor, at) => svg("text", { "text-anchor": anchor, ...at }, text);
  const rule = (x1, y1, x2, y2) => svg("line", { class: "rule", x1, y1, x2, y2 });
  add(
    label(xTitle, "middle", { x: x(0.5), y: height - 6 }),
    label(yTitle, "middle", { transform: `translate(15,${y(0.5)}) rotate(-90)` }),
  );
  byId(id).replaceChildren(picture);
  return {
    x,
    y,
    add,
    xTick: (part, text) =>
      add(rule(x(part), y(0), x(part), y(1)), label(text, "middle", { x: x(part), y: y(0) + 13 })),
    yTick: (part, text) =>
      add(rule(x(0), y(part), x(1), y(part)), label(text, "end", { x: x(0) - 5, y: y(part) + 3 })),
  };
}

/** Marks the powers of ten around `values`, and returns the fraction of the axis for a value. */
function logAxis(values, tick) {
  const low = Math.log10(smallest(values)) - 0.15;
  const high = Math.max(Math.log10(largest(values)) + 0.2, low + 1);
  const part = (value) => (Math.log10(value) - low) / (high - low);
  for (let power = Math.ceil(low); power <= high; power++) {
    tick(part(10 ** power), power < -3 ? `1e${power}` : rounded(10 ** power));
  }
  return part;
}

function slowestView(report) {
  if (!report.profile) return explain("slowest", "Nothing was timed.");
  const rows = [...grouped(report.timed, (step) => [step.kernels[0]])]
    .map(([kernel, steps]) => ({ kernel, steps, seconds: sum(steps.map((s) => s.cost.seconds)) }))
    .sort((a, b) => b.seconds - a.seconds);
  for (const row of rows) {
    const [step] = row.steps;
    row.element = html(
      "button",
      {
        class: `row ${step.provider}`,
        "data-step": step.number,
        title: [step.label, step.type, row.kernel].join("\n"),
        style: `--share: ${percent(row.seconds / rows[0].seconds)}`,
      },
      html("span", {}, step.label, " ", html("small", {}, step.type.replace(/^\w+| /g, ""))),
      html("small", {}, `×${row.steps.length}`),
      html("span", {}, percent(row.seconds / report.seconds)),
    );
  }
  byId("slowest").replaceChildren(...rows.map((row) => row.element));
  return (step) => {
    for (const row of rows) row.element.classList.toggle("related", row.kernel === step.kernels[0]);
    byId("slowest").querySelector(".related")?.scrollIntoView({ block: "nearest" });
  };
}

function rooflineView(report) {
  if (!report.profile) return explain("roofline", `There is no profile: ${report.problem}`);
  const points = report.timed
    .filter(({ cost }) => cost.operations > 0 && cost.bytes > 0)
    .map((step) => ({
      step,
      intensity: step.cost.operations / step.cost.bytes,
      speed: step.cost.operations / step.cost.seconds / 1e9,
      share: step.cost.seconds / report.seconds,
    }));
  if (!points.length) return explain("roofline", "No kernel did any arithmetic.");
  const { limits } = report.profile;
  const [peak, bandwidth] = [limits?.operations_per_second / 1e9, limits?.bytes_per_second / 1e9];
  const intensities = [...points.map((p) => p.intensity), ...(limits ? [peak / bandwidth] : [])];
  const { x, y, add, xTick, yTick } = plot("roofline", "operations per byte", "GFLOP/s");
  const across = logAxis(intensities, xTick);
  const up = logAxis([...points.map((p) => p.speed), ...(limits ? [peak] : [])], yTick);
  byId("roofline-note").textContent = limits
    ? `limits: ${rounded(peak)} GFLOP/s, ${rounded(bandwidth)} GB/s`
    : "the GPU's limits are not measured";
  if (limits) {
    const ridge = peak / bandwidth;
    // The slope enters at the left edge or the bottom one, whichever it meets first.
    const decades = Math.min(across(ridge) / (across(10) - across(1)), up(peak) / (up(10) - up(1)));
    const start = `${x(across(ridge / 10 ** decades))},${y(up(peak / 10 ** decades))}`;
    add(svg("path", { class: "roof", d: `M${start}L${x(across(ridge))},${y(up(peak))}H${x(1)}` }));
  }
  for (const point of points) {
    const { step, intensity, speed, share } = point;
    const at = { cx: x(across(intensity)), cy: y(up(speed)) };
    const attributes = { class: `point ${step.provider}`, "data-step": step.number, ...at };
    const r = 2 + 7 * Math.sqrt(share / points[0].share);
    add((point.circle = svg("circle", { ...attributes, r }, tooltip(step))));
  }
  const marker = svg("circle", { class: "point chosen", "pointer-events": "none" });
  add(marker);
  return (step) => {
    const circle = points.find((point) => point.step === step)?.circle;
    for (const name of ["cx", "cy", "r"])
      marker.setAttribute(name, circle?.getAttribute(name) ?? 0);
  };
}

/** Slots lie one above the other, each as high as the largest buffer that it holds. */
function memoryView({ buffers, steps, typical_size }) {
  const slots = [...grouped(buffers, (buffer) => [buffer.slot]).values()]
    .map((held) => ({ held, bytes: largest(held.map((buffer) => buffer.bytes)) }))
    .sort((a, b) => b.bytes - a.bytes);
  const total = sum(slots.map((slot) => slot.bytes));
  if (!total) return explain("memory", "The model needs no workspace.");
  const unshared = sum(buffers.map((buffer) => buffer.bytes));
  const isExact = buffers.every((buffer) => buffer.exact);
  byId("memory-note").textContent =
    `${isExact ? "" : "about "}${byteSize(total)} holds ${byteSize(unshared)} of buffers`;
  const [, unit] = byteSize(total).split(" ");
  const guess = isExact ? "" : ` (an unknown size counts as ${typical_size})`;
  const { x, y, add, xTick, yTick } = plot("memory", `step${guess}`, `slots, ${unit}`);
  for (const part of [0, 0.5, 1]) yTick(part, rounded(part * parseFloat(byteSize(total))));
  const stride = Math.ceil(steps.length / 50) * 10;
  for (let step = 0; step <= steps.length; step += stride) xTick(step / steps.length, step);
  const height = (bytes) => Math.max(y(0) - y(bytes / total), bytes ? 1.5 : 0);
  const area = (first, end, base, bytes) => ({
    x: x(first / steps.length),
    y: y(base / total) - height(bytes),
    width: x(end / steps.length) - x(first / steps.length),
    height: height(bytes),
  });
  let base = 0;
  slots.forEach(({ held, bytes }, place) => {
    if (place % 2 === 0) add(svg("rect", { class: "slot", ...area(0, steps.length, base, bytes) }));
    for (const buffer of held) {
      const { name, type, slot, device, first, last } = buffer;
      const text = `${name} ${type}\n${byteSize(buffer.bytes)} in slot ${slot} on ${device}`;
      const attributes = { class: `buffer ${device === "cuda" ? device : ""}`, "data-step": first };
      const shape = area(first, last + 1, base, buffer.bytes);
      add((buffer.element = svg("rect", { ...attributes, ...shape }, svg("title", {}, text))));
    }
    base += bytes;
  });
  const cursor = svg("line", { class: "cursor", y1: y(0), y2: y(1) });
  add(cursor);
  return ({ number }) => {
    const at = x((number + 0.5) / steps.length);
    fill(cursor, { x1: at, x2: at }, []);
    for (const { element, first, last } of buffers) {
      element.classList.toggle("related", first <= number && number <= last);
    }
  };
}
