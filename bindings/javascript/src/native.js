// A native library, through koffi.

import { closeSync, fstatSync, openSync, readSync } from "node:fs";

import koffi from "koffi";

import { SIGNATURES, missingFunction } from "./library.js";

const C_TYPES = { void: "void", int: "int32_t", word: "uintptr_t" };

/**
 * Whether an ELF file is shorter than its headers say. The loader would map it, and crash on
 * touching its end. The loaders of macOS and Windows check for themselves.
 * @param {string} path
 */
function isTruncated(path) {
  const file = openSync(path, "r");
  /** @param {number} at @param {number} bytes */
  function field(at, bytes) {
    const buffer = Buffer.alloc(8);
    readSync(file, buffer, 0, bytes, at);
    return Number(buffer.readBigUInt64LE());
  }
  try {
    if (field(0, 4) !== 0x464c457f) return false;
    let end = Math.max(64, field(40, 8) + field(58, 2) * field(60, 2));
    const entrySize = field(54, 2);
    for (let count = field(56, 2), at = field(32, 8); count > 0; count--, at += entrySize) {
      end = Math.max(end, at + entrySize, field(at + 8, 8) + field(at + 32, 8));
    }
    return fstatSync(file).size < end;
  } finally {
    closeSync(file);
  }
}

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
  if (isTruncated(path)) throw new Error("it is truncated");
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
