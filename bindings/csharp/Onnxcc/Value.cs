using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Text;

namespace Onnxcc;

/// <summary>What a port takes or gives. Asking for the other kind throws InvalidCastException.</summary>
public abstract class Value
{
    private protected Value() { }

    public Tensor AsTensor() => (Tensor)this;

    public Sequence AsSequence() => (Sequence)this;
}

/// <summary>Tensors of one type, which may differ in shape.</summary>
public sealed class Sequence(params Tensor[] items) : Value
{
    public IReadOnlyList<Tensor> Items { get; } = [.. items];
}

/// <summary>Elements in row-major order. A scalar has no sizes in its shape.</summary>
public sealed class Tensor : Value
{
    private static readonly Dictionary<Type, ElementType> Types = new()
    {
        [typeof(float)] = ElementType.Float32,
        [typeof(double)] = ElementType.Float64,
        [typeof(Half)] = ElementType.Float16,
        [typeof(bool)] = ElementType.Bool,
        [typeof(sbyte)] = ElementType.Int8,
        [typeof(short)] = ElementType.Int16,
        [typeof(int)] = ElementType.Int32,
        [typeof(long)] = ElementType.Int64,
        [typeof(byte)] = ElementType.UInt8,
        [typeof(ushort)] = ElementType.UInt16,
        [typeof(uint)] = ElementType.UInt32,
        [typeof(ulong)] = ElementType.UInt64,
    };

    private Tensor(ElementType type, Array data, long bytes, long[] shape)
    {
        (Type, Data, Shape) = (type, data, [.. shape]);
        if (shape.Length > CValue.MaxRank)
            throw new ArgumentException($"a tensor has at most {CValue.MaxRank} axes");
        if (ByteCount(type, shape) != bytes)
            throw new ArgumentException($"{this} cannot have {(double)bytes / SizeOf(type)} elements");
        Length = (int)(bytes / SizeOf(type));
    }

    public ElementType Type { get; }

    public IReadOnlyList<long> Shape { get; }

    /// <summary>The number of elements.</summary>
    public int Length { get; }

    /// <summary>The raw bytes. This works for every numeric type, even those that C# lacks.</summary>
    public ReadOnlySpan<byte> Bytes => Type != ElementType.String
        ? MemoryMarshal.CreateReadOnlySpan(ref First, Length * SizeOf(Type))
        : throw new InvalidOperationException($"the tensor is {this}: use {nameof(ToByteStrings)}");

    internal Array Data { get; }

    internal byte[][] Strings =>
        Data as byte[][] ?? throw new InvalidOperationException($"the tensor is {this}, not String");

    private ref byte First => ref MemoryMarshal.GetArrayDataReference(Data);

    /// <summary>Shares <paramref name="values"/>, which a run neither copies nor changes.</summary>
    public static Tensor Create<T>(T[] values, params long[] shape) where T : unmanaged =>
        new(TypeOf<T>(), values, values.LongLength * Unsafe.SizeOf<T>(), shape);

    /// <summary>A tensor of strings, which the model sees as UTF-8.</summary>
    public static Tensor Create(string[] values, params long[] shape) =>
        Create(Array.ConvertAll(values, Encoding.UTF8.GetBytes), shape);

    /// <summary>A tensor of strings that may hold any bytes. It shares <paramref name="values"/>.</summary>
    public static Tensor Create(byte[][] values, params long[] shape) =>
        new(ElementType.String, values, values.LongLength * SizeOf(ElementType.String), shape);

    /// <summary>A tensor of any numeric type, which shares <paramref name="bytes"/>.</summary>
    public static Tensor FromBytes(ElementType type, byte[] bytes, params long[] shape) => type != ElementType.String
        ? new(type, bytes, bytes.Length, shape)
        : throw new ArgumentException($"an array of bytes holds no strings: use {nameof(Create)}");

    public ReadOnlySpan<T> AsSpan<T>() where T : unmanaged => TypeOf<T>() == Type
        ? MemoryMarshal.CreateReadOnlySpan(ref Unsafe.As<byte, T>(ref First), Length)
        : throw new InvalidOperationException($"the tensor is {this}, not {TypeOf<T>()}");

    public T[] ToArray<T>() where T : unmanaged => AsSpan<T>().ToArray();

    /// <summary>Bytes that are not UTF-8 become U+FFFD.</summary>
    public string[] ToStrings() => Array.ConvertAll(Strings, Encoding.UTF8.GetString);

    public byte[][] ToByteStrings() => Array.ConvertAll(Strings, bytes => (byte[])bytes.Clone());

    public override string ToString() => $"{Type}[{string.Join(", ", Shape)}]";

    internal static int ByteCount(ElementType type, long[] shape)
    {
        double bytes = shape.Aggregate((double)SizeOf(type), (product, size) => product * size);
        if (shape.Any(size => size < 0) || bytes > int.MaxValue)
            throw new ArgumentException(
                $"{type}[{string.Join(", ", shape)}] has a negative size, or takes 2 GiB or more");
        return (int)bytes;
    }

    private static ElementType TypeOf<T>() => Types.TryGetValue(typeof(T), out var type)
        ? type
        : throw new NotSupportedException($"ONNX has no element type for {typeof(T)}");

    private static int SizeOf(ElementType type) => type switch
    {
        ElementType.String => Unsafe.SizeOf<CString>(),
        ElementType.Int64 or ElementType.UInt64 or ElementType.Float64 => 8,
        ElementType.Int32 or ElementType.UInt32 or ElementType.Float32 => 4,
        ElementType.Int16 or ElementType.UInt16 or ElementType.Float16 or ElementType.BFloat16 => 2,
        _ => 1,
    };
}
