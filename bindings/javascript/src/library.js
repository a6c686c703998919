// The C API, as a native library and a WebAssembly module both offer it.

/** Each function's result and parameters. A word is a pointer or a size, and here a BigInt. */
export const SIGNATURES = /** @type {const} */ ({
  api_version: ["int"],
  input_count: ["word"],
  output_count: ["word"],
  input: ["word", "word"],
  output: ["word", "word"],
  context_create: ["int", "word", "word"],
  context_free: ["void", "word"],
  run: ["int", "word", "word", "word", "word", "word"],
  value_free: ["void", "word"],
  last_error: ["word", "word"],
});

/**
 * @typedef {object} Library
 * @property {4 | 8} wordBytes
 * @property {(name: keyof typeof SIGNATURES, ...words: bigint[]) => bigint} call
 * @property {(address: bigint, length: number) => ArrayBuffer} read A copy of that memory.
 * @property {(address: bigint) => string} text
 * @property {(bytes: Uint8Array) => bigint} lend Where the library finds these bytes, or a copy.
 * @property {() => void} reclaim Releases all the bytes given to `lend`.
 * @property {() => void} close
 * @property {boolean} hasThreads
 */

/** @type {import("./index.js").ErrorCode[]} In the order of `onnxcc_status`, from 1. */
export const STATUSES = [
  "INVALID_ARGUMENT",
  "INVALID_INPUT",
  "RUN_FAILED",
  "OUT_OF_MEMORY",
  "UNSUPPORTED_CPU",
  "DEVICE_UNAVAILABLE",
  "DEVICE_FAILED",
  "CANCELLED",
];

export class OnnxccError extends Error {
  name = "OnnxccError";

  /** @param {import("./index.js").ErrorCode} code @param {string} message @param {unknown} [cause] */
  constructor(code, message, cause) {
    super(message, cause === undefined ? {} : { cause });
    this.code = code;
  }
}

/** @param {string} name */
export function missingFunction(name) {
  return new Error(`it is a library, but not one that onnxcc compiled with this prefix: it has no ${name}`);
}
