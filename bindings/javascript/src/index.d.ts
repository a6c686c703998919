/// <reference lib="esnext.disposable" />

/** The array that holds each element type. Where JavaScript lacks a type, it holds the bits. */
export interface Arrays {
  float32: Float32Array;
  float64: Float64Array;
  int8: Int8Array;
  int16: Int16Array;
  int32: Int32Array;
  int64: BigInt64Array;
  uint8: Uint8Array;
  uint16: Uint16Array;
  uint32: Uint32Array;
  uint64: BigUint64Array;
  string: string[];
  bool: Uint8Array;
  float16: Uint16Array;
  bfloat16: Uint16Array;
  float8_e4m3fn: Uint8Array;
  float8_e4m3fnuz: Uint8Array;
  float8_e5m2: Uint8Array;
  float8_e5m2fnuz: Uint8Array;
  float8_e8m0fnu: Uint8Array;
  float6_e2m3fn: Uint8Array;
  float6_e3m2fn: Uint8Array;
  float4_e2m1fn: Uint8Array;
  int4: Uint8Array;
  uint4: Uint8Array;
  int2: Uint8Array;
  uint2: Uint8Array;
}

export type ElementType = keyof Arrays;

/** Elements in row-major order. Testing `type` narrows `data`. */
export type Tensor<Type extends ElementType = ElementType> = {
  [Each in Type]: { type: Each; data: Arrays[Each]; shape: number[] };
}[Type];

/** Without a `type`, it has its port's if `data` can hold that, and otherwise that of `data`. */
export interface InputTensor {
  readonly type?: ElementType;
  readonly data: Arrays[ElementType];
  readonly shape: readonly number[];
}

/** An array is a sequence. Nothing selects an input's default, or is an empty optional. */
export type Input = InputTensor | readonly InputTensor[] | null | undefined;
export type Output = Tensor | Tensor[] | null;

/** An input or an output of a model. A sequence has the type and the shape of its items. */
export interface Port {
  readonly name: string;
  readonly kind: "tensor" | "sequence";
  readonly type: ElementType;
  /** An axis that is open has its name, or else null. The shape is null if any rank will do. */
  readonly shape: readonly (number | string | null)[] | null;
  /** Whether its value may be nothing. */
  readonly optional: boolean;
  readonly hasDefault: boolean;
}

export interface Model extends Disposable {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /**
   * Runs the model on this thread. The outputs are ordinary arrays, and outlive the model.
   * `Outputs` states what the model gives, and is not checked.
   */
  run<Outputs = Record<string, Output>>(inputs: Readonly<Record<string, Input>>): Outputs;
  /** Frees the threads and the memory now, rather than when the model is collected. */
  dispose(): void;
}

export interface LoadOptions {
  /** The threads of a native library, counting the caller. The default is one per core. */
  readonly threads?: number;
  /** The `--prefix` that the model was compiled with. */
  readonly prefix?: string;
}

/** In Node, a string is a path. Only a path or a `file:` URL can name a native library. */
export type Source =
  | string
  | URL
  | Response
  | ArrayBuffer
  | ArrayBufferView
  | WebAssembly.Module;

export function load(source: Source, options?: LoadOptions): Promise<Model>;

/** `LOAD_FAILED`, or a status of the C API less its `ONNXCC_`. */
export type ErrorCode =
  | "LOAD_FAILED"
  | "INVALID_ARGUMENT"
  | "INVALID_INPUT"
  | "RUN_FAILED"
  | "OUT_OF_MEMORY"
  | "UNSUPPORTED_CPU"
  | "DEVICE_UNAVAILABLE"
  | "DEVICE_FAILED"
  | "CANCELLED";

export class OnnxccError extends Error {
  private constructor();
  readonly code: ErrorCode;
}
