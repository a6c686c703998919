// Ports and values, to and from the structs of onnxcc.h.

import { OnnxccError } from "./library.js";

/** @import { ElementType, Input, InputTensor, Output, Port, Tensor } from "./index.js" */
/** @import { Library } from "./library.js" */

/** ONNX's number for each type, and its array. An array's own type comes before any other. */
export const TYPES = /** @type {const} */ ({
  float32: [1, Float32Array],
  uint8: [2, Uint8Array],
  int8: [3, Int8Array],
  uint16: [4, Uint16Array],
  int16: [5, Int16Array],
  int32: [6, Int32Array],
  int64: [7, BigInt64Array],
  string: [8, Array],
  bool: [9, Uint8Array],
  float16: [10, Uint16Array],
  float64: [11, Float64Array],
  uint32: [12, Uint32Array],
  uint64: [13, BigUint64Array],
  bfloat16: [16, Uint16Array],
  float8_e4m3fn: [17, Uint8Array],
  float8_e4m3fnuz: [18, Uint8Array],
  float8_e5m2: [19, Uint8Array],
  float8_e5m2fnuz: [20, Uint8Array],
  uint4: [21, Uint8Array],
  int4: [22, Uint8Array],
  float4_e2m1fn: [23, Uint8Array],
  float8_e8m0fnu: [24, Uint8Array],
  uint2: [25, Uint8Array],
  int2: [26, Uint8Array],
  float6_e2m3fn: [27, Uint8Array],
  float6_e3m2fn: [28, Uint8Array],
});
const TYPE_NAMES = /** @type {ElementType[]} */ (Object.keys(TYPES));
const NONE = 0, TENSOR = 1, SEQUENCE = 2;
const MAX_RANK = 16;
const ENCODER = new TextEncoder(), DECODER = new TextDecoder("utf-8", { ignoreBOM: true });

/** The offsets of fields, which depend on the size of a pointer. @param {number} word */
function layouts(word) {
  const data = 24 + 8 * MAX_RANK;
  const tail = { items: data + 3 * word, itemCount: data + 4 * word };
  return {
    port: { kind: 8, type: 16, rank: 24, shape: 32, axisNames: 32 + word, flags: 32 + 2 * word },
    value: { kind: 4, type: 12, rank: 16, shape: 24, data, ...tail },
    portBytes: 48 + 2 * word,
    valueBytes: Math.ceil((tail.itemCount + word) / 8) * 8,
  };
}

/** @param {number} number */
function typeNumbered(number) {
  const name = TYPE_NAMES.find((name) => TYPES[name][0] === number);
  if (!name) throw new Error(`a port has the element type ${number}, which this package lacks`);
  return name;
}

/** @param {ArrayBufferView} array */
const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);

/** @param {readonly number[]} shape */
const elementCount = (shape) => shape.reduce((count, size) => count * size, 1);

/**
 * Checks what the library cannot see, above all that the array is as long as its shape says.
 * @param {InputTensor} tensor @param {Port} port
 */
function checkedType(tensor, port) {
  /** @param {string} problem */
  const invalid = (problem) => new OnnxccError("INVALID_INPUT", `input '${port.name}' ${problem}`);
  const { data, shape, type: stated } = tensor ?? {};
  const isText = Array.isArray(data) && Array.from(data).every((each) => typeof each === "string");
  if (!(ArrayBuffer.isView(data) || isText) || !Array.isArray(shape)) {
    throw invalid("must have a typed array or strings as its `data`, and an array as its `shape`");
  }
  // Unlike `instanceof`, this works across realms.
  const array = Array.isArray(data) ? Array.name : data[Symbol.toStringTag];
  const type = (stated ? [stated] : [port.type, ...TYPE_NAMES]).find(
    (name) => TYPE_NAMES.includes(name) && TYPES[name][1].name === array,
  );
  if (!type) throw invalid(`cannot be ${stated ?? port.type} in a ${array}`);
  if (shape.length > MAX_RANK || !shape.every((size) => Number.isSafeInteger(size) && size >= 0)) {
    throw invalid(`has the shape [${shape}], not up to ${MAX_RANK} whole numbers from 0`);
  }
  if (elementCount(shape) !== data.length) {
    throw invalid(`has the shape [${shape}], but ${data.length} elements`);
  }
  if (type === "bool" && !Array.isArray(data) && bytesOf(data).some((byte) => byte > 1)) {
    throw invalid("is bool, so its elements must be 0 or 1");
  }
  return type;
}

export class Structs {
  /** @param {Library} library */
  constructor(library) {
    this.library = library;
    this.layout = layouts(library.wordBytes);
  }

  /** @param {bigint} address @param {number} length */
  #read(address, length) {
    return new DataView(this.library.read(address, length));
  }

  /** @param {DataView} view @param {number} offset */
  #word(view, offset) {
    const isWide = this.library.wordBytes === 8;
    return isWide ? view.getBigUint64(offset, true) : BigInt(view.getUint32(offset, true));
  }

  /** @param {DataView} view @param {number} offset @param {bigint} word */
  #setWord(view, offset, word) {
    if (this.library.wordBytes === 8) view.setBigUint64(offset, word, true);
    else view.setUint32(offset, Number(word), true);
  }

  /** @param {bigint} address */
  readPointer(address) {
    return this.#word(this.#read(address, this.library.wordBytes), 0);
  }

  /** @param {bigint} address @returns {Port} */
  readPort(address) {
    const { library } = this, at = this.layout.port;
    const view = this.#read(address, this.layout.portBytes);
    /** @param {number} offset */
    const integer = (offset) => Number(view.getBigInt64(offset, true));
    const rank = integer(at.rank);
    const shape = Array.from({ length: rank }, (_, axis) => {
      const size = this.#read(this.#word(view, at.shape) + BigInt(8 * axis), 8).getBigInt64(0, true);
      if (size >= 0) return Number(size);
      const name = this.readPointer(this.#word(view, at.axisNames) + BigInt(library.wordBytes * axis));
      return name ? library.text(name) : null;
    });
    return Object.freeze({
      name: library.text(this.#word(view, 0)),
      kind: integer(at.kind) === SEQUENCE ? "sequence" : "tensor",
      type: typeNumbered(integer(at.type)),
      shape: rank < 0 ? null : Object.freeze(shape),
      optional: integer(at.flags) !== 0,
      hasDefault: integer(at.flags + 8) !== 0,
    });
  }

  /**
   * Lends the library an array with a value for each port.
   * @param {readonly Port[]} ports @param {readonly Input[]} values
   */
  lendValues(ports, values) {
    const { value: at, valueBytes } = this.layout;
    const bytes = new Uint8Array(ports.length * valueBytes);
    ports.forEach((port, index) => {
      const view = new DataView(bytes.buffer, index * valueBytes), value = values[index];
      view.setUint32(0, valueBytes, true);
      if (Array.isArray(value)) {
        for (const item of value) checkedType(item, port);
        view.setInt32(at.kind, SEQUENCE, true);
        this.#setWord(view, at.items, this.lendValues(value.map(() => port), value));
        this.#setWord(view, at.itemCount, BigInt(value.length));
      } else if (value !== null && value !== undefined) {
        const tensor = /** @type {InputTensor} */ (value);
        view.setInt32(at.kind, TENSOR, true);
        view.setInt32(at.type, TYPES[checkedType(tensor, port)][0], true);
        view.setBigInt64(at.rank, BigInt(tensor.shape.length), true);
        tensor.shape.forEach((size, axis) => view.setBigInt64(at.shape + 8 * axis, BigInt(size), true));
        const elements = Array.isArray(tensor.data) ? this.#lendStrings(tensor.data) : bytesOf(tensor.data);
        this.#setWord(view, at.data, this.library.lend(elements));
      }
    });
    return this.library.lend(bytes);
  }

  /** Lends the UTF-8 of strings, and gives an `onnxcc_string` for each. @param {string[]} strings */
  #lendStrings(strings) {
    const word = this.library.wordBytes, elements = new DataView(new ArrayBuffer(2 * word * strings.length));
    const bytes = new Uint8Array(strings.reduce((most, text) => most + 3 * text.length, 0));
    let end = 0;
    const ends = strings.map((text) => (end += ENCODER.encodeInto(text, bytes.subarray(end)).written));
    const first = this.library.lend(bytes.subarray(0, end));
    ends.forEach((end, i) => {
      const start = ends[i - 1] ?? 0;
      this.#setWord(elements, 2 * word * i, first + BigInt(start));
      this.#setWord(elements, 2 * word * i + word, BigInt(end - start));
    });
    return bytesOf(elements);
  }

  /** @param {bigint} address @param {number} count */
  #readStrings(address, count) {
    const word = this.library.wordBytes, elements = this.#read(address, 2 * word * count);
    /** @type {Map<bigint, string>} Equal strings of an output share their address. */
    const known = new Map();
    return Array.from({ length: count }, (_, i) => {
      const data = this.#word(elements, 2 * word * i), length = Number(this.#word(elements, 2 * word * i + word));
      const text = known.get(data) ?? DECODER.decode(this.library.read(data, length));
      known.set(data, text);
      return text;
    });
  }

  /** The addresses in an array of values. @param {bigint} first @param {number} count */
  valueAddresses(first, count) {
    return Array.from({ length: count }, (_, i) => first + BigInt(i * this.layout.valueBytes));
  }

  /** A copy of a value. @param {bigint} address @returns {Output} */
  readValue(address) {
    const at = this.layout.value, view = this.#read(address, this.layout.valueBytes);
    const kind = view.getInt32(at.kind, true);
    if (kind === NONE) return null;
    if (kind === SEQUENCE) {
      const items = this.valueAddresses(this.#word(view, at.items), Number(this.#word(view, at.itemCount)));
      return items.map((item) => /** @type {Tensor} */ (this.readValue(item)));
    }
    const type = typeNumbered(view.getInt32(at.type, true));
    const shape = Array.from({ length: Number(view.getBigInt64(at.rank, true)) }, (_, axis) =>
      Number(view.getBigInt64(at.shape + 8 * axis, true)),
    );
    if (type === "string") {
      return { type, data: this.#readStrings(this.#word(view, at.data), elementCount(shape)), shape };
    }
    const [, Elements] = TYPES[type];
    const length = elementCount(shape) * Elements.BYTES_PER_ELEMENT;
    const data = new Elements(this.library.read(this.#word(view, at.data), length));
    return /** @type {Tensor} */ ({ type, data, shape });
  }
}
