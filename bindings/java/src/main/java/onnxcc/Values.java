package onnxcc;

import com.sun.jna.Memory;
import com.sun.jna.Native;
import com.sun.jna.Pointer;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/**
 * Reads and writes arrays of {@code onnxcc_value}, and owns the native memory of one run. It uses
 * offsets because JNA's {@code Structure} would cost more than a small model's run.
 */
final class Values implements AutoCloseable {
  static final int MAX_RANK = 16;
  static final int NONE = 0, TENSOR = 1, SEQUENCE = 2;
  private static final int KIND = 4, TYPE = 12, RANK = 16, SHAPE = 24, DATA = 152;
  private static final int ITEMS = 176, ITEM_COUNT = 184, SIZE = 192;
  private static final int STRING_LENGTH = 8, STRING_SIZE = 16; // of onnxcc_string

  private final List<Memory> allocated = new ArrayList<>();
  private final List<ByteBuffer> lent = new ArrayList<>(); // kept from the collector

  static Pointer at(Pointer array, long index) {
    return array.share(index * SIZE);
  }

  /** An array of values that are all {@code ONNXCC_NONE}. */
  Pointer empty(int count) {
    Memory array = allocate((long) count * SIZE);
    array.clear();
    for (long i = 0; i < count; i++) {
      array.setInt(i * SIZE, SIZE);
    }
    return array;
  }

  void write(Pointer slot, Value value) {
    if (value instanceof Tensor tensor) {
      long[] shape = tensor.shape();
      slot.setInt(KIND, TENSOR);
      slot.setInt(TYPE, tensor.type().code);
      slot.setLong(RANK, shape.length);
      slot.write(SHAPE, shape, 0, shape.length);
      boolean isText = tensor.type() == ElementType.STRING;
      slot.setPointer(DATA, isText ? addressOf(tensor.strings()) : addressOf(tensor.elements()));
    } else if (value instanceof Sequence sequence) {
      List<Tensor> items = sequence.items();
      Pointer array = empty(items.size());
      for (int i = 0; i < items.size(); i++) {
        write(at(array, i), items.get(i));
      }
      slot.setInt(KIND, SEQUENCE);
      slot.setPointer(ITEMS, array);
      slot.setLong(ITEM_COUNT, items.size());
    }
  }

  /** A copy in Java's heap, or null for {@code ONNXCC_NONE}. */
  static Value read(Pointer slot) {
    if (slot.getInt(KIND) == NONE) {
      return null;
    }
    if (slot.getInt(KIND) == TENSOR) {
      return readTensor(slot);
    }
    List<Tensor> items = new ArrayList<>();
    for (long i = 0; i < slot.getLong(ITEM_COUNT); i++) {
      items.add(readTensor(at(slot.getPointer(ITEMS), i)));
    }
    return new Sequence(items);
  }

  @Override
  public void close() {
    allocated.forEach(Memory::close);
    lent.clear();
  }

  private static Tensor readTensor(Pointer slot) {
    ElementType type = ElementType.of(slot.getInt(TYPE));
    long[] shape = slot.getLongArray(SHAPE, (int) slot.getLong(RANK));
    if (type == ElementType.STRING) {
      int count = Math.toIntExact(Tensor.elementCount(shape));
      return Tensor.ofStrings(readStrings(slot.getPointer(DATA), count), shape);
    }
    byte[] bytes = slot.getPointer(DATA).getByteArray(0, Tensor.byteCount(type, shape));
    return Tensor.wrap(type, ByteBuffer.wrap(bytes), shape);
  }

  private static byte[][] readStrings(Pointer elements, int count) {
    byte[][] strings = new byte[count][];
    for (int i = 0; i < count; i++) {
      long at = (long) i * STRING_SIZE;
      int length = Math.toIntExact(elements.getLong(at + STRING_LENGTH));
      strings[i] = elements.getPointer(at).getByteArray(0, length);
    }
    return strings;
  }

  /** A copy as an array of {@code onnxcc_string}, followed by their bytes. */
  private Pointer addressOf(byte[][] strings) {
    long next = (long) strings.length * STRING_SIZE;
    Memory copy = allocate(next + Arrays.stream(strings).mapToLong(bytes -> bytes.length).sum());
    for (int i = 0; i < strings.length; next += strings[i++].length) {
      copy.setLong((long) i * STRING_SIZE, Pointer.nativeValue(copy) + next);
      copy.setLong((long) i * STRING_SIZE + STRING_LENGTH, strings[i].length);
      copy.write(next, strings[i], 0, strings[i].length);
    }
    return copy;
  }

  private Pointer addressOf(ByteBuffer elements) {
    if (!elements.hasRemaining()) {
      return null;
    }
    if (elements.isDirect()) {
      lent.add(elements);
      return Native.getDirectBufferPointer(elements);
    }
    Memory copy = allocate(elements.remaining());
    copy.getByteBuffer(0, elements.remaining()).put(elements);
    return copy;
  }

  private Memory allocate(long bytes) {
    Memory memory = new Memory(Math.max(bytes, 1));
    allocated.add(memory);
    return memory;
  }
}
