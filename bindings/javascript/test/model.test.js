// Runs the model of tests/bindings/shared.py. MODELS names a folder that holds it as model.so and
// as model.wasm, the model of strings as strings.so and strings.wasm, and the digit classifier as
// digits.so.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { copyFileSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { describe, test } from "node:test";
import { pathToFileURL } from "node:url";

import { OnnxccError, load } from "onnxcc";

/** @import { ErrorCode, Input, Tensor } from "onnxcc" */

/** @param {string} name */
const path = (name) => `${process.env.MODELS}/${name}`;

/** @param {ErrorCode} code @param {RegExp} message */
const failure = (code, message) => ({ name: OnnxccError.name, code, message });

const FEEDS = {
  x: { data: Float32Array.of(1, -2, 3, -4, 5, 6), shape: [2, 3] },
  ids: { data: BigInt64Array.of(1n, 0n, 1n), shape: [3] },
  pieces: [{ data: Int32Array.of(7, 8), shape: [2] }],
};
const EXPECTED = {
  picked: { type: "float32", data: Float32Array.of(-8, 10, 12, 2, -4, 6, -8, 10, 12), shape: [3, 3] },
  positive: { type: "bool", data: Uint8Array.of(0, 1, 1, 1, 0, 1, 0, 1, 1), shape: [3, 3] },
  halves: { type: "float16", data: Uint16Array.of(0x3c00, 0, 0x3c00), shape: [3] },
  total: { type: "float64", data: Float64Array.of(32), shape: [] },
  longer: [
    { type: "int32", data: Int32Array.of(7, 8), shape: [2] },
    { type: "int32", data: Int32Array.of(1, 0, 1), shape: [3] },
  ],
  echo: null,
};
const OUT_OF_RANGE = { ...FEEDS, ids: { data: BigInt64Array.of(2n), shape: [1] } };

/** @param {number} count */
const withIds = (count) => ({ ...FEEDS, ids: { data: new BigInt64Array(count), shape: [count] } });

for (const file of ["model.so", "model.wasm"]) {
  const model = await load(path(file), { threads: 2 });

  describe(file, () => {
    test("describes its ports", () => {
      const [x, , scale, pieces, last] = model.inputs;
      const plain = { kind: "tensor", optional: false, hasDefault: false };
      assert.deepEqual(x, { ...plain, name: "x", type: "float32", shape: ["n", 3] });
      assert.deepEqual([scale.hasDefault, pieces.kind], [true, "sequence"]);
      assert.deepEqual(last, { ...plain, name: "größe", type: "uint8", shape: ["m"], optional: true });
      assert.deepEqual(model.outputs.map(({ name }) => name), Object.keys(EXPECTED));
    });

    test("runs, and its outputs outlive larger runs", () => {
      const outputs = model.run(FEEDS);
      /** @type {{ total: Tensor<"float64"> }} */
      const { total } = model.run(withIds(1 << 20));
      assert.equal(total.data[0], 4 << 20);
      assert.deepEqual(outputs, EXPECTED);
    });

    test("takes a default's place, an optional, a view and empty values", () => {
      const größe = { data: Uint8Array.of(1, 2, 3).subarray(1), shape: [2] };
      const scale = { data: Float32Array.of(1), shape: [] };
      const { total, echo } = model.run({ ...FEEDS, scale, größe });
      assert.deepEqual(echo, { ...größe, type: "uint8" });
      assert.ok(total && !Array.isArray(total) && total.type === "float64");
      assert.equal(total.data[0].toFixed(), "16");
      const { longer } = model.run({ ...withIds(0), pieces: [] });
      assert.deepEqual(longer, [{ type: "int32", data: new Int32Array(), shape: [0] }]);
    });

    test("takes and gives strings", async () => {
      const strings = await load(path(file.replace("model", "strings")));
      const x = { data: ["größer", "", "a\0b", "\ufeff\u{1f600}", "a\0b"], shape: [5] };
      const items = [{ data: [], shape: [0] }, { data: [""], shape: [1] }];
      const { code, chosen, longer } = strings.run({ x, items });
      assert.deepEqual(code, { type: "int64", data: BigInt64Array.of(2n, 3n, -1n, -1n, -1n), shape: [5] });
      assert.deepEqual(chosen, { ...x, type: "string", data: x.data.map((text) => text || "none") });
      assert.deepEqual(longer, [...items, x].map((item) => ({ ...item, type: "string" })));
      assert.throws(() => strings.run({ x: FEEDS.ids, items }), failure("INVALID_INPUT", /must be string/));
      assert.throws(() => model.run({ ...FEEDS, ids: x }), failure("INVALID_INPUT", /but is string/));
      strings.dispose();
    });

    test("throws errors that name the cause, and runs again", () => {
      assert.throws(() => model.run(OUT_OF_RANGE), failure("RUN_FAILED", /2 is out of range/));
      /** @type {[Record<string, Input>, RegExp][]} */
      const cases = [
        [{ x: undefined }, /'x' is missing/],
        [{ y: FEEDS.x }, /no input 'y'/],
        [{ x: { ...FEEDS.x, shape: [3, 2] } }, /axis 1 of input 'x' must have size 3, but has 2/],
        [{ x: { ...FEEDS.x, shape: [9, 3] } }, /shape \[9,3\], but 6 elements/],
        [{ x: { ...FEEDS.x, shape: [-2, -3] } }, /whole numbers/],
        [{ x: { ...FEEDS.x, type: "float64" } }, /cannot be float64 in a Float32Array/],
        [{ ids: FEEDS.pieces[0] }, /must be int64, but is int32/],
        [{ pieces: [FEEDS.ids] }, /item 0 of input 'pieces' must be int32/],
        [{ pieces: FEEDS.pieces[0] }, /must be a sequence/],
        // @ts-expect-error
        [{ x: { data: [1, 2, 3], shape: [1, 3] } }, /typed array/],
      ];
      for (const [change, message] of cases) {
        assert.throws(() => model.run({ ...FEEDS, ...change }), failure("INVALID_INPUT", message));
      }
      assert.deepEqual(model.run(FEEDS), EXPECTED);
    });

    test("holds no more memory after many runs", () => {
      const large = withIds(1 << 14), wrong = { ...large, x: OUT_OF_RANGE.ids };
      const residentAfterRuns = () => {
        for (let run = 0; run < 500; run++) {
          model.run(large);
          assert.throws(() => model.run(wrong));
          if (run % 25 === 0) gc?.();
        }
        return process.memoryUsage.rss();
      };
      const before = residentAfterRuns();
      assert.ok(residentAfterRuns() - before < 30e6); // the inputs alone come to 130 MB
    });

    test("is disposed apart from others of its file", async () => {
      const other = await load(pathToFileURL(path(file)));
      const outputs = other.run(FEEDS);
      other.dispose();
      other[Symbol.dispose]();
      assert.throws(() => other.run(FEEDS), failure("INVALID_ARGUMENT", /disposed/));
      assert.deepEqual([outputs, model.run(FEEDS)], [EXPECTED, EXPECTED]);
    });

    test("refuses wrong options", async () => {
      await assert.rejects(load(path(file), { threads: -1 }), failure("INVALID_ARGUMENT", /-1/));
      await assert.rejects(load(path(file), { prefix: "a" }), failure("LOAD_FAILED", /a_api_version/));
    });
  });
}

test("a program may end while a model's threads still spin", () => {
  const program = `
    const model = await (await import("onnxcc")).load(process.argv[1], { threads: 4 }), n = 1 << 18;
    const x = { data: new Float32Array(3), shape: [1, 3] };
    model.run({ x, ids: { data: new BigInt64Array(n), shape: [n] }, pieces: [] });`;
  for (let attempt = 0; attempt < 5; attempt++) {
    execFileSync(process.execPath, ["--input-type=module", "--eval", program, path("model.so")]);
  }
});

test("WebAssembly loads from memory too", async () => {
  const bytes = readFileSync(path("model.wasm"));
  for (const source of [bytes, new Response(bytes), new WebAssembly.Module(bytes)]) {
    assert.deepEqual((await load(source)).run(FEEDS), EXPECTED);
  }
});

test("what is no model is refused", async () => {
  const sources = [path("absent"), path("model.h"), new Uint8Array(9), new Response("", { status: 404 })];
  for (const source of sources) {
    await assert.rejects(load(source), failure("LOAD_FAILED", /^cannot load/));
  }
});

test("a wrong file is named as Python names it", async () => {
  for (const line of readFileSync(path("wrong/refusals.txt"), "utf8").trim().split("\n")) {
    const [name, cause] = line.split("\t");
    if (name === "module.wasm") continue;
    await assert.rejects(load(path(`wrong/${name}`)), failure("LOAD_FAILED", RegExp(cause)));
  }
});

test("wrong bytes and a wrong download are named", async () => {
  /** @param {string} name */
  const read = (name) => readFileSync(path(name));
  /** @type {[Buffer<ArrayBuffer>, RegExp][]} */
  const cases = [
    [read("wrong/model.onnx"), /not a compiled library; `onnxcc compile --target wasm32`/],
    [read("wrong/pointer.so"), /Git LFS pointer/],
    [read("wrong/static.a"), /static library/],
    [read("wrong/empty.so"), /is empty/],
    [read("model.so"), /native library.*--target wasm32/],
    [read("model.wasm").subarray(0, 5000), /is truncated/],
    [Buffer.from("<!DOCTYPE html>"), /web page/],
    [Buffer.from("\0asm\x01\0\0\0"), /not one that onnxcc compiled/],
  ];
  for (const [bytes, cause] of cases) {
    const served = new Response(bytes, { headers: { "content-type": "application/wasm" } });
    for (const source of [bytes, new Response(bytes), served]) {
      await assert.rejects(load(source), failure("LOAD_FAILED", cause));
    }
  }
});

test("a truncated library is refused", async () => {
  for (const name of ["model.so", "model.wasm"]) {
    const whole = readFileSync(path(name));
    for (const size of [20, 100, whole.length >> 1, whole.length - 1]) {
      writeFileSync(path("truncated"), whole.subarray(0, size));
      await assert.rejects(load(path("truncated")), failure("LOAD_FAILED", /is truncated/));
    }
  }
});

test("a module that ends where a section does is refused", async () => {
  const whole = readFileSync(path("model.wasm"));
  const DATA_SECTION = 11;
  for (let at = 8, id = 0; id !== DATA_SECTION; ) {
    await assert.rejects(load(whole.subarray(0, at)), failure("LOAD_FAILED", /^cannot load/));
    id = whole[at++];
    let size = 0;
    for (let shift = 0, more = true; more; shift += 7) {
      size |= (whole[at] & 127) << shift;
      more = whole[at++] > 127;
    }
    at += size;
  }
});

test("a replaced file is loaded anew", async () => {
  copyFileSync(path("model.so"), path("replaced.so"));
  const first = await load(path("replaced.so"));
  rmSync(path("replaced.so"));
  copyFileSync(path("digits.so"), path("replaced.so"));
  const second = await load(path("replaced.so"));
  assert.deepEqual([first.inputs.length, second.inputs.length], [5, 1]);
});
