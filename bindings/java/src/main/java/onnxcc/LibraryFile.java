package onnxcc;

import com.sun.jna.Platform;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.file.Path;
import java.util.concurrent.ThreadLocalRandom;

/** Workarounds for Linux's loader: truncated files, and stale libraries. */
final class LibraryFile {
  private static final long ELF_MARK = 0x464c457f;

  private LibraryFile() {}

  /**
   * Whether an ELF file is shorter than its headers say. The loader would map it, and crash on
   * touching its end. The loaders of macOS and Windows check for themselves.
   */
  static boolean isTruncated(Path path) throws IOException {
    try (RandomAccessFile file = new RandomAccessFile(path.toFile(), "r")) {
      if (field(file, 0, 4) != ELF_MARK) {
        return false;
      }
      long end = Math.max(64, field(file, 40, 8) + field(file, 58, 2) * field(file, 60, 2));
      long at = field(file, 32, 8), entrySize = field(file, 54, 2);
      for (long count = field(file, 56, 2); count > 0; count--, at += entrySize) {
        long segmentEnd = field(file, at + 8, 8) + field(file, at + 32, 8);
        end = Math.max(end, Math.max(at + entrySize, segmentEnd));
      }
      return file.length() < end;
    }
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
    file.seek(at);
    long value = 0;
    for (int i = 0; i < bytes; i++) {
      value |= (long) Math.max(file.read(), 0) << 8 * i;
    }
    return value;
  }
}
