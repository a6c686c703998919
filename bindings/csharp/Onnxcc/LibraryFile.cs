using System.Runtime.InteropServices;
using System.Text;

namespace Onnxcc;

/// <summary>What the system's loader does badly: naming a wrong file, and noticing a recompiled one.</summary>
internal static class LibraryFile
{
    private const int Shortest = 64, StartBytes = 4096;
    private const string Elf = "\u007fELF", MachO = "\xcf\xfa\xed\xfe", Pe = "MZ", Universal = "\xca\xfe\xba\xbe";

    private static readonly (string Mark, string Kind)[] OtherFiles =
    [
        ("version https://git-lfs", "a Git LFS pointer: `git lfs pull` fetches the file itself"),
        ("!<arch>", "a static library: link it into a program, or compile its model to a shared library"),
        ("\0asm", "a WebAssembly module: load it from JavaScript, or compile its model for this machine"),
        ("", "not a compiled library; `onnxcc compile` makes one of a model"),
    ];

    /// <summary>Why this process cannot load the file, in the words of onnxcc's Python package, or null.</summary>
    public static string? Obstacle(string path)
    {
        if (!File.Exists(path))
            return Directory.Exists(path) ? "it is a folder, not a compiled library" : "there is no such file";
        using var file = new BinaryReader(File.OpenRead(path));
        string start = Encoding.Latin1.GetString(file.ReadBytes(StartBytes));
        bool Starts(string mark) => start.StartsWith(mark, StringComparison.Ordinal);
        string madeFor;
        if (Starts(Elf))
            madeFor = Processor(file.Field(18, 2), 62, 183) + (IsForAndroid(file) ? "-android" : "-linux");
        else if (Starts(MachO))
            madeFor = Processor(file.Field(4, 4), 0x1000007, 0x100000c) + "-macos";
        else if (Starts(Pe))
            madeFor = Processor(file.Field(file.Field(60, 4) + 4, 2), 0x8664, 0xaa64) + "-windows";
        else if (Starts(Universal) && OperatingSystem.IsMacOS())
            return null;
        else
            return start.Length == 0 ? "it is empty" : "it is " + OtherFiles.First(other => Starts(other.Mark)).Kind;
        if (start.Length >= Shortest && madeFor != ThisPlatform())
            return $"it is a library for {madeFor}, and this is {ThisPlatform()}";
        return start.Length < Shortest || (Starts(Elf) && IsTruncated(file)) ? "it is truncated" : null;
    }

    private static string Processor(ulong code, ulong x86, ulong arm) =>
        code == x86 ? "x86_64" : code == arm ? "aarch64" : "unknown";

    private static string ThisPlatform()
    {
        string processor = RuntimeInformation.ProcessArchitecture switch
        {
            Architecture.X64 => "x86_64",
            Architecture.Arm64 => "aarch64",
            var other => other.ToString(),
        };
        string unix = OperatingSystem.IsAndroid() ? "android" : OperatingSystem.IsMacOS() ? "macos" : "linux";
        return $"{processor}-{(OperatingSystem.IsWindows() ? "windows" : unix)}";
    }

    /// <summary>Whether a segment of an ELF file is Android's note.</summary>
    private static bool IsForAndroid(BinaryReader file)
    {
        const ulong Note = 4, Android = 0x64696f72646e41; // its name, as a number
        for (ulong at = file.Field(32, 8), count = file.Field(56, 2); count > 0; count--, at += file.Field(54, 2))
        {
            if (file.Field(at, 4) == Note && file.Field(file.Field(at + 8, 8) + 12, 8) == Android)
                return true;
        }
        return false;
    }

    /// <summary>
    /// Whether an ELF file is shorter than its headers say. The loader would map it, and crash on
    /// touching its end. The loaders of macOS and Windows check for themselves.
    /// </summary>
    private static bool IsTruncated(BinaryReader file)
    {
        ulong end = file.Field(40, 8) + file.Field(58, 2) * file.Field(60, 2), entrySize = file.Field(54, 2);
        for (ulong at = file.Field(32, 8), count = file.Field(56, 2); count > 0; count--, at += entrySize)
            end = Math.Max(end, Math.Max(at + entrySize, file.Field(at + 8, 8) + file.Field(at + 32, 8)));
        return (ulong)file.BaseStream.Length < end;
    }

    /// <summary>A little-endian number. Bytes past the file's end count as 0.</summary>
    private static ulong Field(this BinaryReader file, ulong at, int bytes)
    {
        file.BaseStream.Position = (long)Math.Min(at, (ulong)file.BaseStream.Length);
        return file.ReadBytes(bytes).Select((part, i) => (ulong)part << 8 * i).Aggregate(0UL, (a, b) => a | b);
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
