// Places the steps. dagre ranks them and orders each rank.

const BOX_WIDTH = 176;
const GAP = 12;
const RANK_GAP = 24;
// dagre is given no more at once: its time grows faster than a graph, and it recurses along paths.
const PIECE_STEPS = 200;
// A longer edge, such as a mask's to every layer, is drawn only when one of its ends is chosen.
const NEAR_STEPS = 24;

function edgesOf(steps) {
  const reached = new Set();
  return steps.flatMap(({ number: to, sources }) =>
    sources.map((from) => {
      const isFirstUse = !reached.has(from);
      reached.add(from);
      return { from, to, isNear: to - from <= NEAR_STEPS || isFirstUse };
    }),
  );
}

/** Runs of steps with one partition each. A long one is cut where the fewest edges cross. */
function piecesOf(steps, edges) {
  const crossings = steps.map(() => 0);
  for (const { from, to } of edges.filter((edge) => edge.isNear)) {
    for (let number = from + 1; number <= to; number++) crossings[number]++;
  }
  const pieces = [];
  for (let start = 0, end; start < steps.length; start = end) {
    const ahead = steps.slice(start, start + PIECE_STEPS);
    const [first, ...rest] = ahead.filter((step) => step.partition !== null);
    end = rest.find((step) => step.partition !== first.partition)?.number ?? steps.length;
    if (end - start > PIECE_STEPS) {
      const cuts = ahead.slice(PIECE_STEPS / 2).map((step) => step.number);
      end = cuts.reduce((best, cut) => (crossings[cut] <= crossings[best] ? cut : best));
    }
    pieces.push(steps.slice(start, end));
  }
  return pieces;
}

/**
 * Closes up each rank around x = 0, and gives the greatest width. dagre would straighten the long
 * edges instead, which spreads a deep network over thousands of pixels.
 */
function pack(points) {
  const ranks = [...grouped(points, (point) => [point.y]).values()];
  return largest(
    ranks.map((rank) => {
      const room = (point) => (point.width ?? 0) + GAP;
      const width = sum(rank.map(room));
      let left = -width / 2;
      for (const point of rank.sort((a, b) => a.x - b.x)) {
        point.x = left + room(point) / 2;
        left += room(point);
      }
      return width;
    }),
  );
}

/** The middle of each step's box, and for each edge a point in each rank that it passes `via`. */
function layOut(steps, heights) {
  const edges = edgesOf(steps);
  const places = [];
  let height = 0;
  for (const piece of piecesOf(steps, edges)) {
    const graph = new dagre.graphlib.Graph().setGraph({ ranksep: RANK_GAP, marginy: RANK_GAP });
    for (const { number } of piece) {
      graph.setNode(`${number}`, { width: BOX_WIDTH, height: heights[number] });
    }
    const inner = edges.filter(
      ({ from, to, isNear }) => isNear && from >= piece[0].number && to <= piece.at(-1).number,
    );
    for (const { from, to } of inner) graph.setEdge(`${from}`, `${to}`, {});
    dagre.layout(graph);

    const boxes = piece.map(({ number }) => graph.node(`${number}`));
    const ranks = grouped(boxes, (box) => [box.y]);
    const rankHeight = (y) => largest(ranks.get(y).map((box) => box.height));
    const lowered = (point) => ({ height: rankHeight(point.y), ...point, y: point.y + height });
    places.push(...boxes.map(lowered));
    for (const edge of inner) {
      const { points } = graph.edge(`${edge.from}`, `${edge.to}`);
      edge.via = points.filter((point) => ranks.has(point.y)).map(lowered);
    }
    height += graph.graph().height;
  }
  const width = Math.max(pack([...places, ...edges.flatMap((edge) => edge.via ?? [])]), 0);
  return { places, edges, width: width + 6 * GAP, height };
}
