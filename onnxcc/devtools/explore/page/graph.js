// The graph of steps. Like every view, it gives the function that shows a chosen step.

const LABEL_LENGTH = 19;

function drawStep(report, step, { x, y }) {
  const box = { ...BOX, rx: step.kind === "kernel" ? 6 : BOX.height / 2 };
  const heat = step.cost && report.seconds ? step.cost.seconds / report.timed[0].cost.seconds : 0;
  const middle = { x: BOX.width / 2, "text-anchor": "middle" };
  const time = step.cost ? ` · ${duration(step.cost.seconds)}` : "";
  const isFused = step.nodes.length > 1;
  return svg(
    "g",
    {
      class: `step ${step.provider}`,
      "data-step": step.number,
      transform: `translate(${x - BOX.width / 2},${y - BOX.height / 2})`,
    },
    tooltip(step),
    isFused ? svg("rect", { ...box, class: "layer", x: 3, y: 3 }) : [],
    svg("rect", { ...box, class: "box" }),
    svg("rect", { ...box, class: "heat", opacity: 0.3 * heat }),
    svg("text", { ...middle, y: 17, class: "label" }, shorten(step.label, LABEL_LENGTH)),
    svg(
      "text",
      { ...middle, y: 32 },
      shorten(step.type.replaceAll(" ", ""), 28 - time.length),
      time,
    ),
  );
}

function drawPartition(provider, number, places) {
  const extent = (axis, margin) => {
    const values = places.map((place) => place[axis]);
    return [smallest(values) - margin, largest(values) - smallest(values) + 2 * margin];
  };
  const [x, width] = extent("x", BOX.width / 2 + 34);
  const [y, height] = extent("y", BOX.height / 2 + 16);
  return svg(
    "g",
    { class: `partition ${provider}` },
    svg("rect", { x, y, width, height, rx: 10 }),
    svg("text", { x: x + 8, y: y + 12 }, `${provider} · partition ${number + 1}`),
  );
}

/** An edge runs straight down through the ranks that it passes, or else bows out to the side. */
function drawEdge({ from, to, isNear, via }, places) {
  const route = [places[from], ...(via ?? []), places[to]];
  const bends = route.slice(1).map((below, place) => {
    const above = route[place];
    const [top, bottom] = [above.y + BOX.height / 2, below.y - BOX.height / 2];
    const middle = (top + bottom) / 2;
    const aside = Math.max(above.x, below.x) + BOX.width;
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
  const { places, edges, width, height } = layOut(report.steps);
  const paths = edges.map((edge) => drawEdge(edge, places));
  const boxes = report.steps.map((step) => drawStep(report, step, places[step.number]));
  const members = grouped(report.steps, (step) =>
    step.partition === null ? [] : [step.partition],
  );
  const partitions = [...members].map(([number, steps]) =>
    drawPartition(
      report.partitions[number],
      number,
      steps.map((step) => places[step.number]),
    ),
  );
  const viewBox = `${-width / 2} 0 ${width} ${height}`;
  const picture = svg("svg", { width, height, viewBox }, partitions, paths, boxes);
  const view = byId("graph");
  view.replaceChildren(picture);
  view.scrollTo((width - view.clientWidth) / 2, 0);
  makeMovable(view, picture, width, height);

  return ({ number }) => {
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
