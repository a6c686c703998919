// The structs of onnxcc.h.
using System.Runtime.InteropServices;

namespace Onnxcc;

internal enum Kind { None, Tensor, Sequence }

[StructLayout(LayoutKind.Sequential)]
internal unsafe struct CPort
{
    public nint Name;
    public long Kind, Type, Rank;
    public long* Shape;
    public nint* AxisNames;
    public long Optional, HasDefault;

    public readonly Port Read()
    {
        int rank = (int)Math.Max(Rank, 0);
        return new Port
        {
            Name = Text(Name),
            Type = (ElementType)Type,
            Shape = Rank < 0 ? null : [.. new ReadOnlySpan<long>(Shape, rank)],
            AxisNames = [.. new ReadOnlySpan<nint>(AxisNames, rank).ToArray().Select(Text)],
            IsSequence = Kind == (long)Onnxcc.Kind.Sequence,
            IsOptional = Optional != 0,
            HasDefault = HasDefault != 0,
        };
    }

    private static string Text(nint characters) => Marshal.PtrToStringUTF8(characters) ?? "";
}

[StructLayout(LayoutKind.Sequential)]
internal unsafe struct CString
{
    public nint Data;
    public nuint Length;

    /// <summary>Copies the strings end to end, since pinning each would be slow.</summary>
    public static CString[] Lend(byte[][] strings, Func<Array, nint> pin)
    {
        byte[][] held = [.. strings]; // another thread may change the caller's array
        var (bytes, lent) = (new byte[held.Sum(text => text.Length)], new CString[held.Length]);
        nint start = pin(bytes);
        for (int i = 0, at = 0; i < held.Length; at += held[i++].Length)
        {
            held[i].CopyTo(bytes, at);
            lent[i] = new CString { Data = start + at, Length = (nuint)held[i].Length };
        }
        return lent;
    }

    public readonly byte[] Read() => new ReadOnlySpan<byte>((void*)Data, checked((int)Length)).ToArray();
}

[StructLayout(LayoutKind.Sequential)]
internal unsafe struct CValue
{
    public const int MaxRank = 16;

    public uint StructSize;
    public Kind Kind;
    public int Device;
    public ElementType Type;
    public long Rank;
    public fixed long Shape[MaxRank];
    public nint Data, Release, ReleaseState;
    public CValue* Items;
    public nuint ItemCount;

    public static CValue None => new() { StructSize = (uint)sizeof(CValue) };

    /// <summary>Describes a value, copying only strings, and adds its pinning handles to a list.</summary>
    public static CValue Lend(Value? value, List<GCHandle> pins)
    {
        nint Pin(Array array)
        {
            pins.Add(GCHandle.Alloc(array, GCHandleType.Pinned));
            return pins[^1].AddrOfPinnedObject();
        }

        CValue lent = None;
        if (value is Tensor tensor)
        {
            (lent.Kind, lent.Type, lent.Rank) = (Kind.Tensor, tensor.Type, tensor.Shape.Count);
            for (int axis = 0; axis < lent.Rank; axis++)
                lent.Shape[axis] = tensor.Shape[axis];
            lent.Data = Pin(tensor.Type == ElementType.String ? CString.Lend(tensor.Strings, Pin) : tensor.Data);
        }
        else if (value is Sequence sequence)
        {
            (lent.Kind, lent.ItemCount) = (Kind.Sequence, (nuint)sequence.Items.Count);
            lent.Items = (CValue*)Pin(sequence.Items.Select(item => Lend(item, pins)).ToArray());
        }
        return lent;
    }

    /// <summary>A copy in managed memory.</summary>
    public Value Read()
    {
        if (Kind == Kind.Sequence)
        {
            var items = new Tensor[ItemCount];
            for (int i = 0; i < items.Length; i++)
                items[i] = Items[i].Read().AsTensor();
            return new Sequence(items);
        }
        var shape = new long[Rank];
        for (int axis = 0; axis < Rank; axis++)
            shape[axis] = Shape[axis];
        var bytes = new ReadOnlySpan<byte>((void*)Data, Tensor.ByteCount(Type, shape));
        if (Type == ElementType.String)
        {
            CString[] strings = MemoryMarshal.Cast<byte, CString>(bytes).ToArray();
            return Tensor.Create(Array.ConvertAll(strings, text => text.Read()), shape);
        }
        return Tensor.FromBytes(Type, bytes.ToArray(), shape);
    }
}

[StructLayout(LayoutKind.Sequential)]
internal struct COptions
{
    public uint StructSize;
    public int Threads;
    public nint Allocate, Release, AllocatorState;
    public long DeviceId;
    public nint Stream, Pool;
}
