package onnxcc;

import com.sun.jna.Pointer;
import java.nio.file.Path;
import java.util.Deque;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentLinkedDeque;
import java.util.concurrent.locks.ReadWriteLock;
import java.util.concurrent.locks.ReentrantReadWriteLock;
import java.util.stream.Collectors;
import onnxcc.OnnxccException.Status;

/** A library that onnxcc compiled. Any number of threads may run one model at once. */
public final class Model implements AutoCloseable {
  private final Resources resources;
  private final Cleanup cleanup;
  private final List<Port> inputs;
  private final List<Port> outputs;
  private final List<String> inputNames;

  private Model(Library library, int threads) {
    resources = new Resources(library, threads);
    cleanup = new Cleanup(this, resources::release);
    try {
      inputs = library.ports("input");
      outputs = library.ports("output");
      inputNames = inputs.stream().map(Port::name).collect(Collectors.toList());
      resources.idleContexts.push(resources.takeContext()); // reports a wrong count, CPU or GPU now
    } catch (RuntimeException error) {
      cleanup.clean();
      throw error;
    }
  }

  /** Loads a model that uses one thread for each core. */
  public static Model load(Path library) {
    return load(library, 0);
  }

  /** {@code threads} includes the caller, and is 0 for one per core. */
  public static Model load(Path library, int threads) {
    return new Model(Library.open(library), threads);
  }

  /**
   * Loads {@code libNAME.so}, or this system's form of that, from where the system's loader finds
   * it. On Android that is the app's own package, from which it need not be extracted.
   */
  public static Model loadLibrary(String name) {
    return loadLibrary(name, 0);
  }

  /** {@code threads} is as for {@link #load(Path, int)}. */
  public static Model loadLibrary(String name, int threads) {
    return new Model(Library.open(name, name), threads);
  }

  public List<Port> inputs() {
    return inputs;
  }

  public List<Port> outputs() {
    return outputs;
  }

  /**
   * Gives the outputs in the model's order, as copies that may outlive it. An optional output that
   * has no value is left out.
   *
   * @throws OnnxccException if an input is wrong or the run fails; the model can be run again
   * @throws IllegalStateException if the model is closed
   */
  public Map<String, Value> run(Map<String, ? extends Value> feeds) {
    resources.lock.readLock().lock();
    try (Values values = new Values()) {
      if (resources.isReleased) {
        throw new IllegalStateException("the model is closed");
      }
      Pointer given = values.empty(inputs.size());
      feeds.forEach((name, value) -> values.write(Values.at(given, positionOf(name)), value));
      Pointer results = values.empty(outputs.size());
      Pointer context = resources.takeContext();
      try {
        resources.library.run(context, given, inputs.size(), results, outputs.size());
      } finally {
        resources.idleContexts.push(context);
      }
      return take(results);
    } finally {
      resources.lock.readLock().unlock();
      synchronized (this) {} // keeps it reachable: Android 8 has no reachabilityFence
    }
  }

  /** Waits for the runs under way, frees the threads and workspaces, and unloads the library. */
  @Override
  public void close() {
    cleanup.clean();
  }

  private int positionOf(String name) {
    int position = inputNames.indexOf(name);
    if (position < 0) {
      throw new OnnxccException(Status.INVALID_INPUT, "the model has no input '" + name + "'");
    }
    return position;
  }

  private Map<String, Value> take(Pointer results) {
    try {
      Map<String, Value> named = new LinkedHashMap<>();
      for (int i = 0; i < outputs.size(); i++) {
        Value value = Values.read(Values.at(results, i));
        if (value != null) {
          named.put(outputs.get(i).name(), value);
        }
      }
      return named;
    } finally {
      for (int i = 0; i < outputs.size(); i++) {
        resources.library.free("value", Values.at(results, i));
      }
    }
  }

  /** Native state, kept apart so that a model that is never closed is freed when collected. */
  private static final class Resources {
    final Library library;
    final int threads;
    final Pointer pool;
    final Deque<Pointer> idleContexts = new ConcurrentLinkedDeque<>();
    final ReadWriteLock lock = new ReentrantReadWriteLock(); // runs read, and release writes
    boolean isReleased;

    Resources(Library library, int threads) {
      this.library = library;
      this.threads = threads;
      pool = library.createPool(threads);
    }

    Pointer takeContext() {
      Pointer idle = idleContexts.poll();
      return idle != null ? idle : library.createContext(threads, pool);
    }

    void release() {
      lock.writeLock().lock();
      try {
        isReleased = true;
        idleContexts.forEach(context -> library.free("context", context));
        library.free("pool", pool);
        library.close();
      } finally {
        lock.writeLock().unlock();
      }
    }
  }
}
