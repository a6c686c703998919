package onnxcc;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Objects;

/** Tensors of one type, which may differ in shape. */
public record Sequence(List<Tensor> items) implements Value {
  public Sequence {
    items = Collections.unmodifiableList(new ArrayList<>(items));
    items.forEach(Objects::requireNonNull);
  }

  public static Sequence of(Tensor... items) {
    return new Sequence(Arrays.asList(items));
  }
}
