// The package in Node, where a file may be a native library too.

import { readFile } from "node:fs/promises";
import { resolve } from "node:path";
import { fileURLToPath } from "node:url";

import { loader } from "./model.js";
import { kindOf } from "./obstacles.js";
import { openWasm } from "./wasm.js";

export { OnnxccError } from "./library.js";

export const load = loader(async (source, prefix) => {
  if (source instanceof URL && source.protocol === "file:") source = fileURLToPath(source);
  if (typeof source !== "string") return openWasm(source, prefix);
  if (kindOf(source) === "wasm") return openWasm(await readFile(source), prefix);
  const { openNative } = await import("./native.js"); // WebAssembly runs without koffi
  return openNative(resolve(source), prefix); // a bare name would be sought among the system's
});
