// A WebAssembly module. Growing its memory detaches every view, so none is kept.

import { startOf, wasmObstacle } from "./files.js";
import { OnnxccError, SIGNATURES, missingFunction } from "./library.js";

const MAX_WORD = 2 ** 32 - 1;

/** @param {import("./index.js").Source} source @returns {Promise<WebAssembly.Module>} */
async function compile(source) {
  if (source instanceof WebAssembly.Module) return source;
  if (typeof source === "string" || source instanceof URL) return compile(await fetch(source));
  if (!(source instanceof Response)) return compileBytes(source);
  if (!source.ok) throw new Error(`the server answered ${source.status} ${source.statusText}`);
  if (source.headers.get("content-type") !== "application/wasm") return compileBytes(await source.arrayBuffer());
  const copy = source.clone(); // a server goes by the file's name, so the bytes may still be wrong
  return WebAssembly.compileStreaming(source).catch(async () => compileBytes(await copy.arrayBuffer()));
}

/** @param {ArrayBuffer | ArrayBufferView} source */
async function compileBytes(source) {
  try {
    return await WebAssembly.compile(/** @type {BufferSource} */ (source));
  } catch (cause) {
    if (!(cause instanceof WebAssembly.CompileError)) throw cause;
    const bytes = ArrayBuffer.isView(source)
      ? new Uint8Array(source.buffer, source.byteOffset, source.byteLength)
      : new Uint8Array(source);
    const otherwise = `it is truncated or damaged, or this engine refuses it (${cause.message})`;
    throw new Error(wasmObstacle(startOf(bytes)) ?? otherwise, { cause });
  }
}

/**
 * @param {import("./index.js").Source} source @param {string} prefix
 * @returns {Promise<import("./library.js").Library>}
 */
export async function openWasm(source, prefix) {
  const module = await compile(source);
  const names = WebAssembly.Module.exports(module).map(({ name }) => name);
  for (const name of Object.keys(SIGNATURES)) {
    if (!names.includes(`${prefix}_${name}`)) throw missingFunction(`${prefix}_${name}`);
  }
  const { exports } = await WebAssembly.instantiate(module);
  const memory = /** @type {WebAssembly.Memory} */ (exports.memory);
  const functions = /** @type {Record<string, (...values: unknown[]) => number>} */ (exports);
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
