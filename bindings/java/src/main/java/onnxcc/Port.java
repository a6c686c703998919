package onnxcc;

import java.util.List;

/**
 * An input or an output. For a sequence, the type and shape describe the items.
 *
 * @param shape has -1 for an open size, and is null if the rank may vary
 * @param axisNames has "" for an axis without a name
 * @param isOptional whether it may be left out of the inputs, or be absent from the outputs
 */
public record Port(
    String name,
    ElementType type,
    List<Long> shape,
    List<String> axisNames,
    boolean isSequence,
    boolean isOptional,
    boolean hasDefault) {}
