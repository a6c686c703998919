// Tells what a file is by how it starts, in the words of onnxcc's Python package.

export const START_BYTES = 4096;
export const WASM = "\0asm", ELF = "\x7fELF", MACH_O = "\xcf\xfa\xed\xfe", PE = "MZ";

/** @param {Uint8Array} bytes */
export const startOf = (bytes) => String.fromCharCode(...bytes.subarray(0, START_BYTES));

/** Why a file that is neither a module nor a shared library cannot be loaded. @param {string} start */
export function otherFile(start) {
  if (!start) return "it is empty";
  if (start.startsWith("version https://git-lfs")) {
    return "it is a Git LFS pointer: `git lfs pull` fetches the file itself";
  }
  if (start.startsWith("!<arch>")) {
    return "it is a static library: link it into a program, or compile its model to a shared library";
  }
  if (/^\s*<(!doctype|html)/i.test(start)) return "it is a web page, not a compiled library";
  return "it is not a compiled library; `onnxcc compile` makes one of a model";
}

/** Why this is no WebAssembly module, or undefined if it starts as one. @param {string} start */
export function wasmObstacle(start) {
  if (start.startsWith(WASM)) return undefined;
  const advice = "compile its model with --target wasm32";
  return [ELF, MACH_O, PE].some((mark) => start.startsWith(mark))
    ? `it is a native library, which only Node loads, and only by its path: ${advice}`
    : otherFile(start).replace(/`onnxcc compile`/, "`onnxcc compile --target wasm32`");
}
