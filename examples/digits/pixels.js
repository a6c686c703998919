// Turns a drawing into the model's input. `pixels` in strokes.py does the same for training.
//
// The model learnt from digits that fill the height of a 32x32 bitmap, in bold strokes.
// Each of its 8x8 pixels counts the ink in a block of 4x4.

const BITMAP = 32, BLOCK = 4, PEN = 5, WIDEST = 22;
export const SIDE = BITMAP / BLOCK, FULL_INK = BLOCK * BLOCK;
const USUAL_ASPECT = 0.55, MOST_SLANT = 0.7, STEPS_PER_HEIGHT = 48;
// In the pad's units. A dot is less than the pen's width across.
const DOT = 16, LOWEST = 40, FLATTEST = 2.5;

/** The middle and the length of the points' range on an axis. */
function extent(points, axis) {
  const values = points.map((point) => point[axis]);
  const low = values.reduce((a, b) => Math.min(a, b), Infinity);
  const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  return { middle: (low + high) / 2, length: high - low };
}

/** Evenly spaced points along a stroke, however fast it was drawn. */
function resample(stroke, step) {
  const points = [];
  let ahead = 0;
  stroke.slice(1).forEach(([x, y], i) => {
    const [fromX, fromY] = stroke[i], length = Math.hypot(x - fromX, y - fromY);
    for (; ahead < length; ahead += step) {
      points.push([fromX + ((x - fromX) * ahead) / length, fromY + ((y - fromY) * ahead) / length]);
    }
    ahead -= length;
  });
  return [...points, stroke.at(-1)];
}

/** Shears the points so that x no longer correlates with y. */
function upright(points) {
  const mean = (value) => points.reduce((sum, point) => sum + value(point), 0) / points.length;
  const meanY = mean(([, y]) => y);
  const slant = mean(([x, y]) => x * (y - meanY)) / mean(([, y]) => (y - meanY) ** 2);
  const shear = Math.max(-MOST_SLANT, Math.min(slant, MOST_SLANT));
  return points.map(([x, y]) => [x - shear * y, y]);
}

/** Leaves out the dots that lie apart from the lines, as a stray click does. */
function withoutStrayDots(strokes) {
  const isLine = (stroke) => [0, 1].some((axis) => extent(stroke, axis).length >= DOT);
  const box = [0, 1].map((axis) => extent(strokes.filter(isLine).flat(), axis));
  const isNear = (point) =>
    box.every(({ middle, length }, axis) => Math.abs(point[axis] - middle) <= length / 2 + DOT);
  return strokes.filter((stroke) => isLine(stroke) || isNear(stroke[0]));
}

/** The ink of a pen at these places, counted in blocks. */
function blocks(centres) {
  const bitmap = new Uint8Array(BITMAP * BITMAP), ink = new Float32Array(SIDE * SIDE);
  for (const [x, y] of centres) {
    for (let row = Math.max(Math.floor(y - PEN / 2), 0); row < y + PEN / 2; row++) {
      for (let column = Math.floor(x - PEN / 2); column < x + PEN / 2; column++) {
        bitmap[row * BITMAP + column] |= (column + 0.5 - x) ** 2 + (row + 0.5 - y) ** 2 <= (PEN / 2) ** 2;
      }
    }
  }
  bitmap.forEach((bit, i) => {
    ink[Math.floor(i / BITMAP / BLOCK) * SIDE + Math.floor((i % BITMAP) / BLOCK)] += bit;
  });
  return ink;
}

/** The pixels, whatever the drawing's size, slant and place. Null if it is too small for a digit. */
export function pixels(strokes) {
  const lines = withoutStrayDots(strokes);
  const height = extent(lines.flat(), 1).length;
  if (height < LOWEST || extent(lines.flat(), 0).length > FLATTEST * height) return null;

  const points = upright(lines.flatMap((line) => resample(line, height / STEPS_PER_HEIGHT)));
  const across = extent(points, 0), down = extent(points, 1);
  // The root widens a narrow 0 until its hole shows, and leaves a 1 thin.
  const width = (WIDEST - PEN) * Math.min(Math.sqrt(across.length / height / USUAL_ASPECT), 1);
  return blocks(
    points.map(([x, y]) => [
      BITMAP / 2 + ((x - across.middle) * width) / (across.length || 1),
      BITMAP / 2 + ((y - down.middle) * (BITMAP - PEN)) / height,
    ]),
  );
}
