namespace Onnxcc;

/// <summary>Workarounds for Linux's loader: truncated files, and stale libraries.</summary>
internal static class LibraryFile
{
    private const uint ElfMark = 0x464c457f;

    /// <summary>
    /// Whether an ELF file is shorter than its headers say. The loader would map it, and crash on
    /// touching its end. The loaders of macOS and Windows check for themselves.
    /// </summary>
    public static bool IsTruncated(string path)
    {
        using var file = new BinaryReader(File.OpenRead(path));
        ulong size = (ulong)file.BaseStream.Length;
        ulong Field(ulong at, int bytes)
        {
            file.BaseStream.Position = (long)Math.Min(at, size);
            return file.ReadBytes(bytes).Select((part, i) => (ulong)part << 8 * i).Aggregate(0UL, (a, b) => a | b);
        }

        if (Field(0, 4) != ElfMark)
            return false;
        ulong segments = Field(32, 8), entrySize = Field(54, 2), count = Field(56, 2);
        ulong end = Math.Max(64, Field(40, 8) + Field(58, 2) * Field(60, 2));
        for (ulong at = segments; count > 0; count--, at += entrySize)
            end = Math.Max(end, Math.Max(at + entrySize, Field(at + 8, 8) + Field(at + 32, 8)));
        return size < end;
    }

    /// <summary>
    /// A new spelling of the path. Given one that it knows, the loader would return the library that
    /// it has, though the file was compiled again.
    /// </summary>
    public static string NewName(string path)
    {
        path = Path.GetFullPath(path);
        if (!OperatingSystem.IsLinux())
            return path;
        var padding = Enumerable.Range(0, 48).Select(_ => Random.Shared.Next(2) == 0 ? "/." : "//.");
        return string.Concat(padding) + path;
    }
}
