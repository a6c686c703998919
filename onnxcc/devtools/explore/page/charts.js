// The slowest kernels and the roofline.

const MARGIN = { left: 54, right: 14, top: 8, bottom: 34 };

function explain(id, text) {
  byId(id).replaceChildren(note(text));
  return () => {};
}

/** An empty plot that fills an element. `x` and `y` take a fraction of their axis. */
function plot(element, xTitle, yTitle) {
  const { clientWidth: width, clientHeight: height } = element;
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
  element.replaceChildren(picture);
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
  if (!report.slowest.length) return explain("slowest", "No kernel ran.");
  const rows = report.slowest.map((kernel) => {
    const [step] = kernel.steps;
    const others = kernel.steps.length > 1 ? [counted(kernel.steps.length, "step")] : [];
    return html(
      "button",
      {
        class: `row ${step.provider}`,
        ...choosing({ step, kernel }),
        style: `--share: ${percent(kernel.seconds / (report.slowest[0].seconds || 1))}`,
      },
      html("b", {}, kernel.name),
      html("span", {}, timeAndShare(report, kernel.seconds)),
      html("small", {}, [step.label, step.type.replace(/^\w+| /g, ""), ...others].join(" · ")),
    );
  });
  byId("slowest").replaceChildren(...rows);
  return ({ kernel }) => {
    rows.forEach((row, n) => row.classList.toggle("related", report.slowest[n] === kernel));
    byId("slowest").querySelector(".related")?.scrollIntoView({ block: "nearest" });
  };
}

function rooflineView(report) {
  if (!report.profile) return explain("roofline", "Nothing was timed.");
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
  byId("roofline-note").textContent = limits
    ? `limits: ${rounded(peak)} GFLOP/s, ${rounded(bandwidth)} GB/s`
    : "the GPU's limits are not measured";
  const { x, y, add, xTick, yTick } = plot(byId("roofline"), "operations per byte", "GFLOP/s");
  const across = logAxis(intensities, xTick);
  const up = logAxis([...points.map((p) => p.speed), ...(limits ? [peak] : [])], yTick);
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
    const attributes = { class: `point ${step.provider}`, ...choosing({ step }), ...at };
    const r = 2 + 7 * Math.sqrt(share / points[0].share);
    add((point.circle = svg("circle", { ...attributes, r }, tooltip(step))));
  }
  const marker = svg("circle", { class: "point chosen", "pointer-events": "none" });
  add(marker);
  return ({ step }) => {
    const circle = points.find((point) => point.step === step)?.circle;
    for (const name of ["cx", "cy", "r"])
      marker.setAttribute(name, circle?.getAttribute(name) ?? 0);
  };
}
