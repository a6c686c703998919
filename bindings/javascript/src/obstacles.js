// Checks a file before the system's loader sees it, which would explain it badly, or crash.

import { closeSync, openSync, readSync, statSync } from "node:fs";

import { ELF, MACH_O, PE, START_BYTES, WASM, otherFile, startOf } from "./files.js";

const SHORTEST = 64, UNIVERSAL = "\xca\xfe\xba\xbe";
/** @type {Record<string, string>} */
const NAMES = { x64: "x86_64", arm64: "aarch64", darwin: "macos", win32: "windows" };
const HERE = [process.arch, process.platform].map((name) => NAMES[name] ?? name).join("-");

/** @typedef {(at: number, bytes: number) => number} Field A little-endian number of the file. */

/** @param {number} code @param {number} x86 @param {number} arm */
const architecture = (code, x86, arm) => (code === x86 ? "x86_64" : code === arm ? "aarch64" : "unknown");

/** Android's libraries have a segment with its note. @param {Field} field */
function elfSystem(field) {
  const NOTE = 4, ANDROID = 0x72646e41; // the first four letters of its name
  for (let count = field(56, 2), at = field(32, 8); count > 0; count--, at += field(54, 2)) {
    if (field(at, 4) === NOTE && field(field(at + 8, 8) + 12, 4) === ANDROID) return "android";
  }
  return "linux";
}

/** The platform of a shared library. @param {string} start @param {Field} field */
function platformOf(start, field) {
  if (start.startsWith(ELF)) return `${architecture(field(18, 2), 62, 183)}-${elfSystem(field)}`;
  if (start.startsWith(MACH_O)) return `${architecture(field(4, 4), 0x1000007, 0x100000c)}-macos`;
  if (start.startsWith(PE)) return `${architecture(field(field(60, 4) + 4, 2), 0x8664, 0xaa64)}-windows`;
  return start.startsWith(UNIVERSAL) && process.platform === "darwin" ? HERE : undefined;
}

/**
 * The size of an ELF file, according to its headers. Linux's loader would map a shorter one, and
 * crash on touching its end. The loaders of macOS and Windows check for themselves.
 * @param {Field} field
 */
function elfSize(field) {
  let end = field(40, 8) + field(58, 2) * field(60, 2);
  const entrySize = field(54, 2);
  for (let count = field(56, 2), at = field(32, 8); count > 0; count--, at += entrySize) {
    end = Math.max(end, at + entrySize, field(at + 8, 8) + field(at + 32, 8));
  }
  return end;
}

/**
 * Whether the file is a module or a library of this machine. Throws for any other.
 * @param {string} path @returns {"wasm" | "native"}
 */
export function kindOf(path) {
  const stats = statSync(path, { throwIfNoEntry: false });
  if (stats?.isDirectory()) throw new Error("it is a folder, not a compiled library");
  if (!stats) throw new Error("there is no such file");
  const file = openSync(path, "r");
  /** @param {number} at @param {number} length */
  function read(at, length) {
    const buffer = Buffer.alloc(length);
    return buffer.subarray(0, readSync(file, buffer, 0, length, Math.min(at, Number.MAX_SAFE_INTEGER)));
  }
  /** @type {Field} */
  const field = (at, bytes) => read(at, bytes).reduceRight((value, byte) => value * 256 + byte, 0);
  try {
    const start = startOf(read(0, START_BYTES));
    if (start.startsWith(WASM)) return "wasm";
    const madeFor = platformOf(start, field);
    if (!madeFor) throw new Error(otherFile(start));
    if (stats.size < SHORTEST) throw new Error("it is truncated");
    if (madeFor !== HERE) throw new Error(`it is a library for ${madeFor}, and this is ${HERE}`);
    if (start.startsWith(ELF) && stats.size < elfSize(field)) throw new Error("it is truncated");
    return "native";
  } finally {
    closeSync(file);
  }
}
