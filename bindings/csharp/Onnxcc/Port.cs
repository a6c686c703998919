namespace Onnxcc;

/// <summary>Numbered as in ONNX. An element of fewer than 8 bits takes the low bits of a byte.</summary>
public enum ElementType
{
    Float32 = 1, UInt8, Int8, UInt16, Int16, Int32, Int64, String,
    Bool = 9, Float16, Float64, UInt32, UInt64,
    BFloat16 = 16, Float8E4M3FN, Float8E4M3FNUZ, Float8E5M2, Float8E5M2FNUZ, UInt4, Int4,
    Float4E2M1FN, Float8E8M0FNU, UInt2, Int2, Float6E2M3FN, Float6E3M2FN,
}

/// <summary>An input or an output. For a sequence, the type and shape describe the items.</summary>
public sealed class Port
{
    internal Port() { }

    public required string Name { get; init; }
    public required ElementType Type { get; init; }

    /// <summary>Has -1 for an open size. Null if the rank may vary.</summary>
    public required IReadOnlyList<long>? Shape { get; init; }

    /// <summary>Has "" for an axis without a name.</summary>
    public required IReadOnlyList<string> AxisNames { get; init; }

    public required bool IsSequence { get; init; }

    /// <summary>Whether it may be left out of the inputs, or be absent from the outputs.</summary>
    public required bool IsOptional { get; init; }

    public required bool HasDefault { get; init; }
}
