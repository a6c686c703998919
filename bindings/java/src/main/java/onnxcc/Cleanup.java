package onnxcc;

import java.lang.ref.PhantomReference;
import java.lang.ref.ReferenceQueue;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/** Runs an action once: on request, or when its owner is collected. Android 12 has no Cleaner. */
final class Cleanup extends PhantomReference<Object> {
  private static final ReferenceQueue<Object> COLLECTED = new ReferenceQueue<>();
  private static final Set<Cleanup> PENDING = ConcurrentHashMap.newKeySet();

  static {
    Thread thread = new Thread(Cleanup::serve, "onnxcc cleanup");
    thread.setDaemon(true);
    thread.setContextClassLoader(null);
    thread.start();
  }

  private final Runnable action;

  Cleanup(Object owner, Runnable action) {
    super(owner, COLLECTED);
    this.action = action;
    PENDING.add(this);
  }

  void clean() {
    if (PENDING.remove(this)) {
      action.run();
    }
  }

  private static void serve() {
    while (true) {
      try {
        ((Cleanup) COLLECTED.remove()).clean();
      } catch (InterruptedException | RuntimeException ignored) {
        // Nobody is left to tell, and other owners still need this thread.
      }
    }
  }
}
