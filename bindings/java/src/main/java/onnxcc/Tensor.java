package onnxcc;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;

/**
 * Elements in row-major order. A scalar has no sizes in its shape.
 *
 * <p>{@code of} and {@code to...Array} copy. An unsigned type is read as the signed one of its size.
 */
public final class Tensor implements Value {
  private final ElementType type;
  private final long[] shape;
  private final ByteBuffer data;
  private final byte[][] strings; // null for a tensor of numbers

  private Tensor(ElementType type, ByteBuffer data, byte[][] strings, long[] shape) {
    this.type = type;
    this.shape = shape.clone();
    this.data = data.slice();
    this.strings = strings;
    if (shape.length > Values.MAX_RANK) {
      throw new IllegalArgumentException("a tensor has at most " + Values.MAX_RANK + " axes");
    }
    if (byteCount(type, this.shape) != this.data.remaining()) {
      throw new IllegalArgumentException(this + " cannot have " + data.remaining() + " bytes");
    }
  }

  /**
   * A tensor of any numeric type, which shares the remaining bytes of {@code data}. They are read in the
   * machine's byte order. A run does not copy a direct buffer.
   */
  public static Tensor wrap(ElementType type, ByteBuffer data, long... shape) {
    if (type == ElementType.STRING) {
      throw new IllegalArgumentException("a buffer holds no strings: use Tensor.of");
    }
    return new Tensor(type, data, null, shape);
  }

  public static Tensor of(float[] values, long... shape) {
    Tensor tensor = allocate(ElementType.FLOAT32, values.length, shape);
    tensor.elements().asFloatBuffer().put(values);
    return tensor;
  }

  public static Tensor of(double[] values, long... shape) {
    Tensor tensor = allocate(ElementType.FLOAT64, values.length, shape);
    tensor.elements().asDoubleBuffer().put(values);
    return tensor;
  }

  public static Tensor of(long[] values, long... shape) {
    Tensor tensor = allocate(ElementType.INT64, values.length, shape);
    tensor.elements().asLongBuffer().put(values);
    return tensor;
  }

  public static Tensor of(int[] values, long... shape) {
    Tensor tensor = allocate(ElementType.INT32, values.length, shape);
    tensor.elements().asIntBuffer().put(values);
    return tensor;
  }

  public static Tensor of(short[] values, long... shape) {
    Tensor tensor = allocate(ElementType.INT16, values.length, shape);
    tensor.elements().asShortBuffer().put(values);
    return tensor;
  }

  public static Tensor of(byte[] values, long... shape) {
    return wrap(ElementType.INT8, ByteBuffer.wrap(values.clone()), shape);
  }

  public static Tensor of(boolean[] values, long... shape) {
    Tensor tensor = allocate(ElementType.BOOL, values.length, shape);
    for (int i = 0; i < values.length; i++) {
      tensor.data.put(i, (byte) (values[i] ? 1 : 0));
    }
    return tensor;
  }

  /** A tensor of strings, which the model sees as UTF-8. */
  public static Tensor of(String[] values, long... shape) {
    var encoded = Arrays.stream(values).map(text -> text.getBytes(StandardCharsets.UTF_8));
    return ofStrings(encoded.toArray(byte[][]::new), shape);
  }

  /** A tensor of strings that may hold any bytes. */
  public static Tensor of(byte[][] values, long... shape) {
    return ofStrings(copyOf(values), shape);
  }

  public ElementType type() {
    return type;
  }

  public long[] shape() {
    return shape.clone();
  }

  /** The number of elements. */
  public int size() {
    return strings != null ? strings.length : data.remaining() / type.byteSize();
  }

  /** A read-only view, in the machine's byte order. A tensor of strings has none. */
  public ByteBuffer bytes() {
    if (strings != null) {
      throw new IllegalStateException("the tensor is " + this + ": use toByteStrings");
    }
    return data.asReadOnlyBuffer().order(ByteOrder.nativeOrder());
  }

  public float[] toFloatArray() {
    float[] values = new float[size()];
    elementsOf(ElementType.FLOAT32).asFloatBuffer().get(values);
    return values;
  }

  public double[] toDoubleArray() {
    double[] values = new double[size()];
    elementsOf(ElementType.FLOAT64).asDoubleBuffer().get(values);
    return values;
  }

  public long[] toLongArray() {
    long[] values = new long[size()];
    elementsOf(ElementType.INT64, ElementType.UINT64).asLongBuffer().get(values);
    return values;
  }

  public int[] toIntArray() {
    int[] values = new int[size()];
    elementsOf(ElementType.INT32, ElementType.UINT32).asIntBuffer().get(values);
    return values;
  }

  public short[] toShortArray() {
    short[] values = new short[size()];
    elementsOf(ElementType.INT16, ElementType.UINT16).asShortBuffer().get(values);
    return values;
  }

  public byte[] toByteArray() {
    byte[] values = new byte[size()];
    elementsOf(ElementType.INT8, ElementType.UINT8).get(values);
    return values;
  }

  public boolean[] toBooleanArray() {
    ByteBuffer elements = elementsOf(ElementType.BOOL);
    boolean[] values = new boolean[size()];
    for (int i = 0; i < values.length; i++) {
      values[i] = elements.get(i) != 0;
    }
    return values;
  }

  /** Bytes that are not UTF-8 become U+FFFD. */
  public String[] toStringArray() {
    var decoded = Arrays.stream(strings()).map(bytes -> new String(bytes, StandardCharsets.UTF_8));
    return decoded.toArray(String[]::new);
  }

  public byte[][] toByteStrings() {
    return copyOf(strings());
  }

  @Override
  public String toString() {
    return type + Arrays.toString(shape);
  }

  ByteBuffer elements() {
    return data.duplicate().order(ByteOrder.nativeOrder());
  }

  byte[][] strings() {
    elementsOf(ElementType.STRING);
    return strings;
  }

  static Tensor ofStrings(byte[][] strings, long[] shape) {
    requireCount(strings.length, shape);
    return new Tensor(ElementType.STRING, ByteBuffer.allocate(0), strings, shape);
  }

  /** The number of elements, saturated just above the largest {@code int}. */
  static long elementCount(long[] shape) {
    final long tooMany = Integer.MAX_VALUE + 1L;
    long count = 1;
    for (long size : shape) {
      if (size < 0) {
        throw new IllegalArgumentException(Arrays.toString(shape) + " has a negative size");
      }
      count = Math.min(count * Math.min(size, tooMany), tooMany);
    }
    return count;
  }

  static int byteCount(ElementType type, long[] shape) {
    long bytes = elementCount(shape) * type.byteSize();
    if (bytes > Integer.MAX_VALUE) {
      throw new IllegalArgumentException(type + Arrays.toString(shape) + " takes 2 GiB or more");
    }
    return (int) bytes;
  }

  private static void requireCount(int count, long[] shape) {
    if (elementCount(shape) != count) {
      throw new IllegalArgumentException(
          "the shape " + Arrays.toString(shape) + " cannot have " + count + " elements");
    }
  }

  private static Tensor allocate(ElementType type, int count, long[] shape) {
    requireCount(count, shape);
    return new Tensor(type, ByteBuffer.allocate(byteCount(type, shape)), null, shape);
  }

  private static byte[][] copyOf(byte[][] strings) {
    return Arrays.stream(strings).map(byte[]::clone).toArray(byte[][]::new);
  }

  private ByteBuffer elementsOf(ElementType... wanted) {
    if (!Arrays.asList(wanted).contains(type)) {
      throw new IllegalStateException("the tensor is " + this + ", not " + wanted[0]);
    }
    return elements();
  }
}
