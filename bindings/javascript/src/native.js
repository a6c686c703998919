// A native library, through koffi.

import koffi from "koffi";

import { SIGNATURES, missingFunction } from "./library.js";

const C_TYPES = { void: "void", int: "int32_t", word: "uintptr_t" };

/**
 * A new spelling of an absolute path. Given one that it knows, the loader would return the library
 * that it has, though the file was compiled again.
 * @param {string} path
 */
function newName(path) {
  const length = process.platform === "linux" ? 48 : 0;
  return Array.from({ length }, () => (Math.random() < 0.5 ? "/." : "//.")).join("") + path;
}

/** @param {string} path @param {string} prefix @returns {import("./library.js").Library} */
export function openNative(path, prefix) {
  const library = koffi.load(newName(path));
  /** @type {Record<string, (...words: bigint[]) => number | bigint | undefined>} */
  const functions = {};
  for (const [name, signature] of Object.entries(SIGNATURES)) {
    const [result, ...parameters] = signature.map((type) => C_TYPES[type]);
    try {
      functions[name] = library.func(`${prefix}_${name}`, result, parameters);
    } catch {
      library.unload();
      throw missingFunction(`${prefix}_${name}`);
    }
  }
  /** @type {Uint8Array[]} Keeps them from the garbage collector. */
  const lent = [];
  return {
    wordBytes: 8,
    hasThreads: true,
    call: (name, ...words) => BigInt(functions[name](...words) ?? 0),
    // A `koffi.view` would hold some memory until the event loop turns.
    read: (address, length) => (length ? koffi.decode(address, "uint8_t", length) : new Uint8Array()).buffer,
    text: (address) => koffi.decode(address, "char", -1),
    lend(bytes) {
      lent.push(bytes);
      return bytes.length ? koffi.address(bytes) : 0n;
    },
    reclaim: () => void (lent.length = 0),
    close: () => library.unload(),
  };
}
