package onnxcc;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.FutureTask;
import onnxcc.OnnxccException.Status;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.function.Executable;

/** The models and their answers are described in tests/bindings/shared.py. */
final class ModelTest {
  private static final String MODELS = System.getenv("ONNXCC_TEST_MODELS");

  private Model model;

  @BeforeAll
  static void requireModels() {
    assumeTrue(MODELS != null, "ONNXCC_TEST_MODELS is not set: run pytest on tests/bindings");
  }

  @BeforeEach
  void load() {
    model = Model.load(Path.of(MODELS, "shared.so"), 2);
  }

  @AfterEach
  void close() {
    model.close();
  }

  @Test
  void describesPorts() {
    List<Port> inputs = model.inputs();
    assertEquals(
        new Port("x", ElementType.FLOAT32, List.of(-1L, 3L), List.of("n", ""), false, false, false),
        inputs.get(0));
    assertTrue(inputs.get(2).hasDefault() && inputs.get(3).isSequence());
    assertTrue(inputs.get(4).isOptional() && inputs.get(4).name().equals("größe"));
  }

  @Test
  void outputsOutliveTheirModel() throws Exception {
    Map<String, Value> outputs = model.run(feeds(1, 0, 1));
    model.close();
    assertFalse(Files.readString(Path.of("/proc/self/maps")).contains("/shared.so"));
    assertThrows(IllegalStateException.class, () -> model.run(feeds(0)));
    Tensor picked = outputs.get("picked").asTensor();
    assertArrayEquals(new long[] {3, 3}, picked.shape());
    assertArrayEquals(new float[] {-8, 10, 12, 2, -4, 6, -8, 10, 12}, picked.toFloatArray(), 0);
    boolean[] positive = outputs.get("positive").asTensor().toBooleanArray();
    assertArrayEquals(new boolean[] {false, true, true, true}, Arrays.copyOf(positive, 4));
    assertEquals(0x3c00, outputs.get("halves").asTensor().bytes().getShort());
    List<Tensor> longer = outputs.get("longer").asSequence().items();
    assertArrayEquals(new int[] {7, 8}, longer.get(0).toIntArray());
    assertArrayEquals(new int[] {1, 0, 1}, longer.get(1).toIntArray());
    assertEquals(32, total(outputs));
    assertFalse(outputs.containsKey("echo"));
  }

  @Test
  void takesDefaultsOptionalsAndEmptyValues() {
    assertEquals(16, total(runWith("scale", Tensor.of(new float[] {1}))));
    Tensor bytes = Tensor.wrap(ElementType.UINT8, ByteBuffer.wrap(new byte[] {9, -56}, 1, 1), 1);
    assertArrayEquals(new byte[] {-56}, runWith("größe", bytes).get("echo").asTensor().toByteArray());
    assertArrayEquals(new long[] {0, 3}, model.run(feeds()).get("picked").asTensor().shape());
    assertEquals(1, runWith("pieces", Sequence.of()).get("longer").asSequence().items().size());
  }

  @Test
  void readsADirectBufferFromItsPosition() {
    ByteBuffer direct = ByteBuffer.allocateDirect(8).order(ByteOrder.nativeOrder());
    direct.putFloat(9).putFloat(4, 3);
    assertEquals(48, total(runWith("scale", Tensor.wrap(ElementType.FLOAT32, direct))));
  }

  @Test
  void passesEveryElementType() {
    try (Model types = Model.load(Path.of(MODELS, "types.so"))) {
      Map<String, Tensor> inputs = new HashMap<>();
      for (Port port : types.inputs()) {
        assertEquals(port.name(), port.type().name().toLowerCase(Locale.ROOT));
        int width = port.shape().get(0).intValue();
        byte[] ones = new byte[width * width];
        Arrays.fill(ones, (byte) 1);
        inputs.put(port.name(), Tensor.wrap(port.type(), ByteBuffer.wrap(ones), width));
      }
      Map<String, Value> outputs = types.run(inputs);
      assertEquals(ElementType.values().length - 1, outputs.size());
      inputs.forEach((name, given) ->
          assertEquals(given.bytes(), outputs.get("same_" + name).asTensor().bytes()));
    }
  }

  @Test
  void passesStrings() {
    String[] words = {"größer", "", "a\0b"};
    byte[][] raw = {{-1}, {}};
    try (Model strings = Model.load(Path.of(MODELS, "strings.so"))) {
      Sequence items = Sequence.of(Tensor.of(raw, 2), Tensor.of(new String[0], 0));
      Map<String, Value> outputs = strings.run(Map.of("x", Tensor.of(words, 3), "items", items));
      assertArrayEquals(new long[] {2, 3, -1}, outputs.get("code").asTensor().toLongArray());
      assertEquals("none", outputs.get("chosen").asTensor().toStringArray()[1]);
      List<Tensor> longer = outputs.get("longer").asSequence().items();
      assertArrayEquals(raw, longer.get(0).toByteStrings());
      assertEquals(0, longer.get(1).size());
      assertArrayEquals(words, longer.get(2).toStringArray());
    }
    assertThrows(IllegalArgumentException.class, () -> Tensor.of(words, 2));
    assertThrows(IllegalStateException.class, Tensor.of(words, 3)::toLongArray);
  }

  @Test
  void reportsErrors() throws Exception {
    Tensor integers = Tensor.of(new int[] {1, 2, 3}, 1, 3);
    fails(Status.RUN_FAILED, "out of range", () -> model.run(feeds(2)));
    fails(Status.INVALID_INPUT, "'größe' must be uint8", () -> runWith("größe", integers));
    fails(Status.INVALID_INPUT, "no input 'z'", () -> runWith("z", integers));
    fails(Status.INVALID_INPUT, "'x' is missing", () -> model.run(Map.of()));
    fails(Status.INVALID_ARGUMENT, "thread count", () -> Model.load(Path.of(MODELS, "types.so"), -1));
    fails(Status.LOAD_FAILED, "no --prefix", () -> Model.load(Path.of(MODELS, "prefixed.so")));
    for (String line : Files.readAllLines(Path.of(MODELS, "wrong", "refusals.txt"))) {
      String[] refusal = line.split("\t");
      fails(Status.LOAD_FAILED, refusal[1], () -> Model.load(Path.of(MODELS, "wrong", refusal[0])));
    }
    assertThrows(IllegalStateException.class, integers::toFloatArray);
    assertThrows(IllegalArgumentException.class, () -> Tensor.of(new int[1], 4));
    assertThrows(IllegalArgumentException.class, () -> Tensor.of(new int[1], -1, -1));
    assertThrows(IllegalArgumentException.class, () -> Tensor.of(new int[0], 1L << 32, 1L << 32));
    assertEquals(14, total(model.run(feeds(1))));
  }

  @Test
  void loadsAReplacedFileAnew() throws IOException {
    Path path = Files.copy(Path.of(MODELS, "shared.so"), Path.of(MODELS, "replaced-java.so"));
    try (Model first = Model.load(path)) {
      Files.delete(path);
      try (Model second = Model.load(Files.copy(Path.of(MODELS, "digits.so"), path))) {
        assertEquals(List.of(5, 1), List.of(first.inputs().size(), second.inputs().size()));
      }
    }
  }

  @Test
  void closingOneLeavesAnotherOfTheSameFile() {
    Model.load(Path.of(MODELS, "shared.so")).close();
    assertEquals(14, total(model.run(feeds(1))));
  }

  @Test
  @Timeout(120)
  void closesWhileThreadsRunIt() throws Exception {
    CountDownLatch runs = new CountDownLatch(400);
    List<FutureTask<?>> tasks = new ArrayList<>();
    for (int count = 1; count <= 4; count++) {
      long[] ids = new long[count];
      Executable untilClosed = () -> {
        for (; ; runs.countDown()) {
          assertEquals(4 * ids.length, total(model.run(feeds(ids))));
        }
      };
      tasks.add(new FutureTask<>(() -> assertThrows(IllegalStateException.class, untilClosed)));
    }
    tasks.forEach(task -> new Thread(task).start());
    runs.await();
    model.close();
    for (FutureTask<?> task : tasks) {
      task.get();
    }
  }

  private static Map<String, Value> feeds(long... ids) {
    return Map.of(
        "x", Tensor.of(new float[] {1, -2, 3, -4, 5, 6}, 2, 3),
        "ids", Tensor.of(ids, ids.length),
        "pieces", Sequence.of(Tensor.of(new int[] {7, 8}, 2)));
  }

  private Map<String, Value> runWith(String name, Value value) {
    Map<String, Value> inputs = new HashMap<>(feeds(1, 0, 1));
    inputs.put(name, value);
    return model.run(inputs);
  }

  private static long total(Map<String, Value> outputs) {
    return Math.round(outputs.get("total").asTensor().toDoubleArray()[0]);
  }

  private static void fails(Status status, String text, Executable action) {
    OnnxccException error = assertThrows(OnnxccException.class, action);
    assertEquals(status, error.status());
    assertTrue(error.getMessage().contains(text), error.getMessage());
  }
}
