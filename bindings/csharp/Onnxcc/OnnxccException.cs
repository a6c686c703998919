namespace Onnxcc;

/// <summary>A failure to load, and then the statuses of the C API.</summary>
public enum Status
{
    LoadFailed = -1,
    InvalidArgument = 1, InvalidInput, RunFailed, OutOfMemory, UnsupportedCpu,
    DeviceUnavailable, DeviceFailed, Cancelled,
}

/// <summary>A library cannot be loaded, or a run failed.</summary>
public sealed class OnnxccException : Exception
{
    internal OnnxccException(Status status, string message) : base(message) => Status = status;

    public Status Status { get; }
}
