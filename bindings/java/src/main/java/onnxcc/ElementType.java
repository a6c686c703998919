package onnxcc;

/** ONNX's element types. An element of fewer than 8 bits takes the low bits of a byte. */
public enum ElementType {
  FLOAT32(1, 4),
  UINT8(2, 1),
  INT8(3, 1),
  UINT16(4, 2),
  INT16(5, 2),
  INT32(6, 4),
  INT64(7, 8),
  BOOL(9, 1),
  FLOAT16(10, 2),
  FLOAT64(11, 8),
  UINT32(12, 4),
  UINT64(13, 8),
  BFLOAT16(16, 2),
  FLOAT8_E4M3FN(17, 1),
  FLOAT8_E4M3FNUZ(18, 1),
  FLOAT8_E5M2(19, 1),
  FLOAT8_E5M2FNUZ(20, 1),
  UINT4(21, 1),
  INT4(22, 1),
  FLOAT4_E2M1FN(23, 1),
  FLOAT8_E8M0FNU(24, 1),
  UINT2(25, 1),
  INT2(26, 1),
  FLOAT6_E2M3FN(27, 1),
  FLOAT6_E3M2FN(28, 1),
  STRING(8, 0);

  final int code;
  private final int byteSize;

  ElementType(int code, int byteSize) {
    this.code = code;
    this.byteSize = byteSize;
  }

  /** The bytes that one element takes, or 0 for a string. */
  public int byteSize() {
    return byteSize;
  }

  static ElementType of(long code) {
    for (ElementType type : values()) {
      if (type.code == code) {
        return type;
      }
    }
    throw new OnnxccException(
        OnnxccException.Status.LOAD_FAILED, "ONNX's element type " + code + " is not supported");
  }
}
