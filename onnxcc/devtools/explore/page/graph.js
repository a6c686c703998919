// The graph of steps. Like every view, it gives the function that shows a choice.

const LINE_HEIGHT = 15;
const PADDING = 6;
const FONTS = { label: "600 12px system-ui, sans-serif", remark: "10.5px system-ui, sans-serif" };
const ruler = html("canvas").getContext("2d");

/** Breaks a text into lines that fit a box: between words, and else between characters. */
function wrap(text, font) {
  ruler.font = font;
  const fits = (line) => ruler.measureText(line.trimEnd()).width <= BOX_WIDTH - 3 * PADDING;
  if (fits(text)) return [text];
  const lines = [""];
  for (const word of text.split(/(?<=[ /.,])/)) {
    for (const piece of fits(word) ? [word] : word) {
      if (fits(lines.at(-1) + piece)) lines.push(lines.pop() + piece);
      else lines.push(piece);
    }
  }
  return lines;
}

function linesOf({ label, type, cost, reached }) {
  const time = cost ? duration(cost.seconds) : reached ? "" : "did not run";
  const remark = [type.replaceAll(" ", ""), time.replaceAll(" ", "\u00a0")].filter(Boolean);
  return Object.entries({ label, remark: remark.join(" · ") }).flatMap(([kind, text]) =>
    wrap(text, FONTS[kind]).map((line) => ({ kind, line })),
  );
}

function drawStep(report, step, lines, { x, y, width, height }) {
  const box = { width, height, rx: step.kind === "kernel" ? 6 : 18 };
  const heat = step.cost && report.seconds ? step.cost.seconds / report.timed[0].cost.seconds : 0;
  const middle = { x: width / 2, "text-anchor": "middle" };
  const isFused = step.nodes.length > 1;
  return svg(
    "g",
    {
      class: `step ${step.provider}${step.reached ? "" : " skipped"}`,
      ...choosing({ step }),
      transform: `translate(${x - width / 2},${y - height / 2})`,
    },
    tooltip(step),
    isFused ? svg("rect", { ...box, class: "layer", x: 3, y: 3 }) : [],
    svg("rect", { ...box, class: "box" }),
    svg("rect", { ...box, class: "heat", opacity: 0.3 * heat }),
    lines.map(({ kind, line }, n) =>
      svg("text", { ...middle, y: PADDING + 11 + n * LINE_HEIGHT, class: kind }, line),
    ),
  );
}

function drawPartition(provider, number, within, places) {
  const extent = (axis, size, margin) => {
    const low = smallest(places.map((place) => place[axis] - place[size] / 2)) - margin;
    return [low, largest(places.map((place) => place[axis] + place[size] / 2)) + margin - low];
  };
  const [x, width] = extent("x", "width", 28);
  const [y, height] = extent("y", "height", 16);
  const title = [provider, `partition ${number + 1}`, ...(within ? [within.part] : [])];
  return svg(
    "g",
    { class: `partition ${provider}` },
    svg("rect", { x, y, width, height, rx: 10 }),
    svg("text", { x: x + 8, y: y + 12 }, title.join(" · ")),
  );
}

/** An edge runs straight down through the ranks that it passes, or else bows out to the side. */
function drawEdge({ from, to, isNear, via }, places) {
  const route = [places[from], ...(via ?? []), places[to]];
  const bends = route.slice(1).map((below, place) => {
    const above = route[place];
    const [top, bottom] = [above.y + above.height / 2, below.y - below.height / 2];
    const middle = (top + bottom) / 2;
    const aside = Math.max(above.x, below.x) + BOX_WIDTH;
    const handles =
      via || Math.abs(bottom - top) <= 2 * RANK_GAP
        ? [above.x, middle, below.x, middle]
        : [aside, top + RANK_GAP, aside, bottom - RANK_GAP];
    return `${above.x},${top}C${handles} ${below.x},${bottom}`;
  });
  return svg("path", { class: isNear ? "edge" : "edge far", d: `M${bends.join("L")}` });
}

/** Dragging pans; the buttons, and the wheel with Ctrl, zoom about the middle. */
function makeMovable(view, picture, width, height) {
  let scale = 1;
  function zoom(factor) {
    const x = view.scrollLeft + Math.min(view.clientWidth, width * scale) / 2;
    const y = view.scrollTop + view.clientHeight / 2;
    const change = Math.min(Math.max(scale * factor, 0.05), 2) / scale;
    scale *= change;
    fill(picture, { width: width * scale, height: height * scale }, []);
    view.scrollTo(x * change - view.clientWidth / 2, y * change - view.clientHeight / 2);
  }
  byId("zoom-in").onclick = () => zoom(1.4);
  byId("zoom-out").onclick = () => zoom(1 / 1.4);
  byId("widen").onclick = () => {
    const before = view.clientWidth;
    document.querySelector("main").classList.toggle("wide");
    view.scrollBy((before - view.clientWidth) / 2, 0);
  };
  view.onwheel = (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoom(event.deltaY < 0 ? 1.1 : 1 / 1.1);
  };
  view.onpointermove = (event) => {
    if (event.buttons === 1) view.scrollBy(-event.movementX, -event.movementY);
  };
}

function graphView(report) {
  const lines = report.steps.map(linesOf);
  const heights = lines.map((each) => each.length * LINE_HEIGHT + 2 * PADDING);
  const { places, edges, width, height } = layOut(report.steps, heights);
  const paths = edges.map((edge) => drawEdge(edge, places));
  const boxes = report.steps.map((step, n) => drawStep(report, step, lines[n], places[n]));
  const members = grouped(report.steps, (step) =>
    step.partition === null ? [] : [step.partition],
  );
  const partitions = [...members].map(([number, steps]) =>
    drawPartition(
      report.partitions[number],
      number,
      steps[0].within,
      steps.map((step) => places[step.number]),
    ),
  );
  const viewBox = `${-width / 2} 0 ${width} ${height}`;
  const picture = svg("svg", { width, height, viewBox }, partitions, paths, boxes);
  const view = byId("graph");
  view.replaceChildren(picture);
  view.scrollTo((width - view.clientWidth) / 2, 0);
  makeMovable(view, picture, width, height);

  return ({ step: { number } }) => {
    boxes.forEach((box, each) => box.classList.toggle("chosen", each === number));
    edges.forEach(({ from, to }, each) => {
      paths[each].classList.toggle("related", from === number || to === number);
    });
    const [box, seen] = [boxes[number], view].map((each) => each.getBoundingClientRect());
    const isSeen = (low, high) => box[low] >= seen[low] && box[high] <= seen[high];
    if (!isSeen("top", "bottom") || !isSeen("left", "right")) {
      view.scrollBy(
        box.x + box.width / 2 - (seen.x + seen.width / 2),
        box.y + box.height / 2 - (seen.y + seen.height / 2),
      );
    }
  };
}
