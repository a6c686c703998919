package onnxcc;

/** A library cannot be loaded, or a run failed. */
public final class OnnxccException extends RuntimeException {
  private static final long serialVersionUID = 1L;

  /** A failure to load, and then the statuses of the C API in its order. */
  public enum Status {
    LOAD_FAILED,
    INVALID_ARGUMENT,
    INVALID_INPUT,
    RUN_FAILED,
    OUT_OF_MEMORY,
    UNSUPPORTED_CPU,
    DEVICE_UNAVAILABLE,
    DEVICE_FAILED,
    CANCELLED;

    static Status of(int code) {
      return code < values().length ? values()[code] : RUN_FAILED;
    }
  }

  private final Status status;

  OnnxccException(Status status, String message) {
    super(message);
    this.status = status;
  }

  public Status status() {
    return status;
  }
}
