package onnxcc;

import com.sun.jna.Function;
import com.sun.jna.Memory;
import com.sun.jna.NativeLibrary;
import com.sun.jna.Platform;
import com.sun.jna.Pointer;
import com.sun.jna.ptr.PointerByReference;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import onnxcc.OnnxccException.Status;

/** The functions of onnxcc.h, in one compiled library. A size_t is a long. */
final class Library implements AutoCloseable {
  private static final int API_VERSION = 1;
  private static final int RTLD_NOW = 2, RTLD_LOCAL = Platform.isMac() ? 4 : 0;
  private static final int OPTIONS_THREADS = 4, OPTIONS_POOL = 48, OPTIONS_SIZE = 56;

  private final NativeLibrary library;

  private Library(NativeLibrary library) {
    this.library = library;
  }

  static Library open(Path path) {
    try {
      String wrongFile = LibraryFile.obstacle(path.toFile());
      if (wrongFile != null) {
        throw cannotLoad(path.toString(), wrongFile);
      }
    } catch (IOException error) {
      throw cannotLoad(path.toString(), error.getMessage());
    }
    return open(LibraryFile.newName(path), path.toString());
  }

  /** {@code name} is a path or a library's bare name, and messages call it {@code shown}. */
  static Library open(String name, String shown) {
    // JNA shares a library among those who open it with equal options, and closes it for them all.
    Map<String, Object> options = new HashMap<>();
    options.put("onnxcc.opening", UUID.randomUUID());
    if (!Platform.isWindows()) {
      options.put(com.sun.jna.Library.OPTION_OPEN_FLAGS, RTLD_NOW | RTLD_LOCAL);
    }
    Library opened;
    try {
      opened = new Library(NativeLibrary.getInstance(name, options));
    } catch (UnsatisfiedLinkError error) {
      throw cannotLoad(shown, String.valueOf(error.getMessage()).replace(name, shown));
    }
    String obstacle = opened.obstacle();
    if (obstacle != null) {
      opened.close();
      throw cannotLoad(shown, obstacle);
    }
    return opened;
  }

  /** Reads the ports. The role is "input" or "output". */
  List<Port> ports(String role) {
    List<Port> ports = new ArrayList<>();
    long count = function(role + "_count").invokeLong(arguments());
    for (long i = 0; i < count; i++) {
      ports.add(port(function(role).invokePointer(arguments(i))));
    }
    return Collections.unmodifiableList(ports);
  }

  Pointer createPool(int threads) {
    return function("pool_create").invokePointer(arguments(threads));
  }

  Pointer createContext(int threads, Pointer pool) {
    PointerByReference context = new PointerByReference();
    try (Memory options = new Memory(OPTIONS_SIZE)) {
      options.clear();
      options.setInt(0, OPTIONS_SIZE);
      options.setInt(OPTIONS_THREADS, threads);
      options.setPointer(OPTIONS_POOL, pool);
      int status = function("context_create").invokeInt(arguments(options, context));
      check(status, context.getValue());
      return context.getValue();
    } catch (OnnxccException error) {
      free("context", context.getValue());
      throw error;
    }
  }

  void run(Pointer context, Pointer inputs, long inputCount, Pointer outputs, long outputCount) {
    Object[] arguments = arguments(context, inputs, inputCount, outputs, outputCount);
    check(function("run").invokeInt(arguments), context);
  }

  /** Frees an object. The kind is "pool", "context" or "value". */
  void free(String kind, Pointer pointer) {
    function(kind + "_free").invokeVoid(arguments(pointer));
  }

  @Override
  public void close() {
    library.close();
  }

  private String obstacle() {
    if (!exports("run")) {
      return "it is a library, but not one that onnxcc compiled with no --prefix";
    }
    int version = function("api_version").invokeInt(arguments());
    return version > API_VERSION ? "it needs a newer version of this binding" : null;
  }

  private boolean exports(String name) {
    try {
      return function(name) != null;
    } catch (UnsatisfiedLinkError absent) {
      return false;
    }
  }

  private Function function(String name) {
    return library.getFunction("onnxcc_" + name);
  }

  private void check(int status, Pointer context) {
    if (status != 0) {
      Pointer message = function("last_error").invokePointer(arguments(context));
      throw new OnnxccException(Status.of(status), text(message));
    }
  }

  private static Port port(Pointer described) {
    final int name = 0, kind = 8, type = 16, rank = 24, shape = 32, axisNames = 40;
    final int optional = 48, hasDefault = 56;
    List<Long> sizes = new ArrayList<>();
    List<String> names = new ArrayList<>();
    for (long axis = 0; axis < described.getLong(rank); axis++) {
      sizes.add(described.getPointer(shape).getLong(axis * Long.BYTES));
      names.add(text(described.getPointer(axisNames).getPointer(axis * Long.BYTES)));
    }
    return new Port(
        text(described.getPointer(name)),
        ElementType.of(described.getLong(type)),
        described.getLong(rank) < 0 ? null : Collections.unmodifiableList(sizes),
        Collections.unmodifiableList(names),
        described.getLong(kind) == Values.SEQUENCE,
        described.getLong(optional) != 0,
        described.getLong(hasDefault) != 0);
  }

  private static String text(Pointer characters) {
    return characters == null ? "" : characters.getString(0, "UTF-8");
  }

  private static Object[] arguments(Object... arguments) {
    return arguments;
  }

  private static OnnxccException cannotLoad(String name, String cause) {
    return new OnnxccException(Status.LOAD_FAILED, "cannot load " + name + ": " + cause);
  }
}
