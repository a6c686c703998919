package onnxcc;

import com.sun.jna.Platform;
import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.concurrent.ThreadLocalRandom;

/** What the system's loader does badly: naming a wrong file, and noticing a recompiled one. */
final class LibraryFile {
  private static final int SHORTEST = 64, START_BYTES = 4096, NOTE = 4;
  private static final long ANDROID = 0x64696f72646e41L; // "Android", as a little-endian number
  private static final String ELF = "\177ELF", MACH_O = "\317\372\355\376", PE = "MZ";
  private static final String UNIVERSAL = "\312\376\272\276";
  private static final String[][] OTHER_FILES = {
    {"version https://git-lfs", "a Git LFS pointer: `git lfs pull` fetches the file itself"},
    {"!<arch>", "a static library: link it into a program, or compile its model to a shared library"},
    {"\0asm", "a WebAssembly module: load it from JavaScript, or compile its model for this machine"},
  };

  private LibraryFile() {}

  /** Why this process cannot load the file, in the words of onnxcc's Python package, or null. */
  static String obstacle(File path) throws IOException {
    if (!path.isFile()) {
      return path.isDirectory() ? "it is a folder, not a compiled library" : "there is no such file";
    }
    try (RandomAccessFile file = new RandomAccessFile(path, "r")) {
      String kind = wrongKind(file);
      return kind == null ? null : "it is " + kind;
    }
  }

  private static String wrongKind(RandomAccessFile file) throws IOException {
    byte[] bytes = new byte[(int) Math.min(file.length(), START_BYTES)];
    file.readFully(bytes);
    String start = new String(bytes, StandardCharsets.ISO_8859_1);
    for (String[] other : OTHER_FILES) {
      if (start.startsWith(other[0])) {
        return other[1];
      }
    }
    String madeFor;
    if (start.startsWith(ELF)) {
      madeFor = architecture(field(file, 18, 2), 62, 183) + (isForAndroid(file) ? "-android" : "-linux");
    } else if (start.startsWith(MACH_O)) {
      madeFor = architecture(field(file, 4, 4), 0x1000007, 0x100000c) + "-macos";
    } else if (start.startsWith(PE)) {
      madeFor = architecture(field(file, field(file, 60, 4) + 4, 2), 0x8664, 0xaa64) + "-windows";
    } else if (start.startsWith(UNIVERSAL) && Platform.isMac()) {
      return null;
    } else {
      return start.isEmpty() ? "empty" : "not a compiled library; `onnxcc compile` makes one of a model";
    }
    if (start.length() < SHORTEST) {
      return "truncated";
    }
    if (!madeFor.equals(thisPlatform())) {
      return "a library for " + madeFor + ", and this is " + thisPlatform();
    }
    return start.startsWith(ELF) && isTruncated(file) ? "truncated" : null;
  }

  private static String architecture(long code, long x86, long arm) {
    return code == x86 ? "x86_64" : code == arm ? "aarch64" : "unknown";
  }

  /** Whether a segment of an ELF file is Android's note. */
  private static boolean isForAndroid(RandomAccessFile file) throws IOException {
    long at = field(file, 32, 8), entrySize = field(file, 54, 2);
    for (long count = field(file, 56, 2); count > 0; count--, at += entrySize) {
      if (field(file, at, 4) == NOTE && field(file, field(file, at + 8, 8) + 12, 8) == ANDROID) {
        return true;
      }
    }
    return false;
  }

  private static String thisPlatform() {
    String unix = Platform.isAndroid() ? "android" : Platform.isMac() ? "macos" : "linux";
    String system = Platform.isWindows() ? "windows" : unix;
    return Platform.ARCH.replace('-', '_') + "-" + system;
  }

  /**
   * Whether an ELF file is shorter than its headers say. The loader would map it, and crash on
   * touching its end. The loaders of macOS and Windows check for themselves.
   */
  private static boolean isTruncated(RandomAccessFile file) throws IOException {
    long end = field(file, 40, 8) + field(file, 58, 2) * field(file, 60, 2);
    long at = field(file, 32, 8), entrySize = field(file, 54, 2);
    for (long count = field(file, 56, 2); count > 0; count--, at += entrySize) {
      long segmentEnd = field(file, at + 8, 8) + field(file, at + 32, 8);
      end = Math.max(end, Math.max(at + entrySize, segmentEnd));
    }
    return file.length() < end;
  }

  /**
   * A new spelling of the path. Given one that it knows, the loader would return the library that
   * it has, though the file was compiled again.
   */
  static String newName(Path path) {
    StringBuilder padding = new StringBuilder();
    for (int step = 0; Platform.isLinux() && step < 48; step++) {
      padding.append(ThreadLocalRandom.current().nextBoolean() ? "/." : "//.");
    }
    return padding.toString() + path.toAbsolutePath();
  }

  /** A little-endian number. Bytes past the file's end count as 0. */
  private static long field(RandomAccessFile file, long at, int bytes) throws IOException {
    file.seek(at < 0 ? file.length() : Math.min(at, file.length()));
    long value = 0;
    for (int i = 0; i < bytes; i++) {
      value |= (long) Math.max(file.read(), 0) << 8 * i;
    }
    return value;
  }
}
