// A WebAssembly module. Growing its memory detaches every view, so none is kept.

import { OnnxccError, SIGNATURES, missingFunction } from "./library.js";

const MAX_WORD = 2 ** 32 - 1;

/** @param {import("./index.js").Source} source @returns {Promise<WebAssembly.Module>} */
async function compile(source) {
  if (source instanceof WebAssembly.Module) return source;
  if (typeof source === "string" || source instanceof URL) return compile(await fetch(source));
  if (!(source instanceof Response)) return WebAssembly.compile(source);
  if (!source.ok) throw new Error(`the server answered ${source.status} ${source.statusText}`);
  return source.headers.get("content-type") === "application/wasm"
    ? WebAssembly.compileStreaming(source)
    : WebAssembly.compile(await source.arrayBuffer());
}

/**
 * @param {import("./index.js").Source} source @param {string} prefix
 * @returns {Promise<import("./library.js").Library>}
 */
export async function openWasm(source, prefix) {
  const { exports } = await WebAssembly.instantiate(await compile(source));
  const memory = /** @type {WebAssembly.Memory} */ (exports.memory);
  const functions = /** @type {Record<string, (...values: unknown[]) => number>} */ (exports);
  for (const name of Object.keys(SIGNATURES)) {
    if (!functions[`${prefix}_${name}`]) throw missingFunction(`${prefix}_${name}`);
  }
  functions.seed(BigInt(Math.floor(Math.random() * Number.MAX_SAFE_INTEGER)));

  /** @param {bigint | number} address @param {number} [length] */
  const view = (address, length) => new Uint8Array(memory.buffer, Number(address), length);
  // A module that ends just before its data is valid, with zeros for its weights and its texts.
  if (!view(functions[`${prefix}_last_error`](0) >>> 0)[0]) throw new Error("it is truncated");
  /** @type {number[]} */
  const lent = [];
  return {
    wordBytes: 4,
    hasThreads: false,
    // An address above 2 GiB arrives as a negative number.
    call: (name, ...words) => BigInt(functions[`${prefix}_${name}`](...words.map(Number)) >>> 0),
    read: (address, length) => view(address, length).slice().buffer,
    text(address) {
      let length = 0;
      for (const rest = view(address); rest[length]; ) length++;
      return new TextDecoder().decode(view(address, length));
    },
    lend(bytes) {
      const address = bytes.length <= MAX_WORD ? functions.malloc(bytes.length) >>> 0 : 0;
      if (!address) {
        throw new OnnxccError("OUT_OF_MEMORY", `out of memory: cannot allocate ${bytes.length} bytes`);
      }
      lent.push(address);
      view(address).set(bytes);
      return BigInt(address);
    },
    reclaim: () => lent.splice(0).forEach((address) => functions.free(address)),
    close() {},
  };
}
