// The script of index.html.

import { load } from "onnxcc";
import { FULL_INK, SIDE, pixels } from "./pixels.js";

const PEN = 20;

const [pad, seen, digit, hint, chances, status, clear] = "pad seen digit hint chances status clear"
  .split(" ")
  .map((id) => document.getElementById(id));
const bars = Array.from({ length: 10 }, () =>
  chances.appendChild(document.createElement("li")).appendChild(document.createElement("progress")),
);

const strokes = [];
const strokeOfPointer = new Map();

function paint(context) {
  context.clearRect(0, 0, pad.width, pad.height);
  Object.assign(context, { lineWidth: PEN, lineCap: "round", lineJoin: "round" });
  context.beginPath();
  for (const stroke of strokes) {
    context.moveTo(stroke[0][0] + 0.1, stroke[0][1]); // a line of no length would not show
    for (const point of stroke) context.lineTo(...point);
  }
  context.stroke();
}

function show(model) {
  paint(pad.getContext("2d"));
  const data = pixels(strokes), picture = new ImageData(SIDE, SIDE);
  data?.forEach((ink, i) => (picture.data[4 * i + 3] = (255 * ink) / FULL_INK));
  seen.getContext("2d").putImageData(picture, 0, 0);

  const odds = data && model.run({ images: { data, shape: [1, SIDE, SIDE] } }).probabilities.data;
  bars.forEach((bar, i) => (bar.value = odds ? odds[i] : 0));
  digit.value = odds ? odds.indexOf(Math.max(...odds)) : "";
  hint.hidden = Boolean(odds) || !strokes.length || strokeOfPointer.size > 0;
}

function listen(model) {
  const extend = (event) => {
    const stroke = strokeOfPointer.get(event.pointerId), scale = pad.width / pad.clientWidth;
    if (!stroke) return;
    stroke.push([event.offsetX * scale, event.offsetY * scale]);
    show(model);
  };
  pad.onpointerdown = (event) => {
    pad.setPointerCapture(event.pointerId);
    strokes.push([]);
    strokeOfPointer.set(event.pointerId, strokes.at(-1));
    extend(event);
  };
  pad.onpointermove = extend;
  pad.onpointerup = pad.onpointercancel = (event) => {
    strokeOfPointer.delete(event.pointerId);
    show(model);
  };
  clear.onclick = () => {
    strokes.length = 0;
    show(model);
  };
  show(model);
}

try {
  listen(await load("digits.wasm"));
  status.textContent = "An ONNX model, compiled to WebAssembly, reads it as you draw.";
} catch (error) {
  status.textContent = `${error.message}. The top of this page's source says how to compile it.`;
}
document.body.ariaBusy = "false";
