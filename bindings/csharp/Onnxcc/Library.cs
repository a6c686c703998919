using System.Collections.Concurrent;
using System.Runtime.InteropServices;

namespace Onnxcc;

/// <summary>
/// A compiled library with its threads and contexts. It calls through function pointers, since
/// DllImport would tie the assembly to one model.
/// </summary>
internal sealed unsafe class Library : SafeHandle
{
    private const int ApiVersion = 1;

    private readonly string path;
    private readonly int threads;
    private readonly nint pool;
    private readonly ConcurrentStack<nint> idleContexts = new();
    private readonly delegate* unmanaged<COptions*, nint*, int> contextCreate;
    private readonly delegate* unmanaged<nint, CValue*, nuint, CValue*, nuint, int> run;
    private readonly delegate* unmanaged<nint, nint> lastError;
    private readonly delegate* unmanaged<nint, void> contextFree, poolFree;
    private readonly delegate* unmanaged<CValue*, void> valueFree;

    public Library(string path, int threads) : base(0, ownsHandle: true)
    {
        (this.path, this.threads) = (path, threads);
        string name = LibraryFile.NewName(path);
        try
        {
            if (LibraryFile.Obstacle(path) is string obstacle)
                throw CannotLoad(obstacle);
            SetHandle(NativeLibrary.Load(name));
            run = (delegate* unmanaged<nint, CValue*, nuint, CValue*, nuint, int>)Find("run");
            contextCreate = (delegate* unmanaged<COptions*, nint*, int>)Find("context_create");
            lastError = (delegate* unmanaged<nint, nint>)Find("last_error");
            contextFree = (delegate* unmanaged<nint, void>)Find("context_free");
            poolFree = (delegate* unmanaged<nint, void>)Find("pool_free");
            valueFree = (delegate* unmanaged<CValue*, void>)Find("value_free");
            if (((delegate* unmanaged<int>)Find("api_version"))() > ApiVersion)
                throw CannotLoad("it needs a newer version of this binding");
            pool = ((delegate* unmanaged<int, nint>)Find("pool_create"))(threads);
            idleContexts.Push(TakeContext()); // reports a wrong count, CPU or GPU now
        }
        catch (Exception error)
        {
            Dispose();
            if (error is DllNotFoundException or BadImageFormatException or IOException or UnauthorizedAccessException)
                throw CannotLoad(error.Message.Replace(name, path));
            throw;
        }
    }

    public override bool IsInvalid => handle == 0;

    /// <summary>Reads the ports. The role is "input" or "output".</summary>
    public IReadOnlyList<Port> Ports(string role)
    {
        var describe = (delegate* unmanaged<nuint, CPort*>)Find(role);
        var ports = new Port[((delegate* unmanaged<nuint>)Find($"{role}_count"))()];
        for (int i = 0; i < ports.Length; i++)
            ports[i] = describe((nuint)i)->Read();
        return ports.AsReadOnly();
    }

    /// <summary>Gives a copy of each output, or null where there is none.</summary>
    public Value?[] Run(CValue[] inputs, int outputCount)
    {
        CValue[] outputs = [.. Enumerable.Repeat(CValue.None, outputCount)];
        bool isHeld = false;
        DangerousAddRef(ref isHeld);
        nint context = 0;
        fixed (CValue* given = inputs, results = outputs)
        {
            try
            {
                context = TakeContext();
                int status = run(context, given, (nuint)inputs.Length, results, (nuint)outputCount);
                if (status != 0)
                    throw Failure(status, context);
                return Array.ConvertAll(outputs, value => value.Kind == Kind.None ? null : value.Read());
            }
            finally
            {
                for (int i = 0; i < outputCount; i++)
                    valueFree(results + i);
                if (context != 0)
                    idleContexts.Push(context);
                DangerousRelease();
            }
        }
    }

    protected override bool ReleaseHandle()
    {
        while (idleContexts.TryPop(out nint context))
            contextFree(context);
        if (pool != 0)
            poolFree(pool);
        NativeLibrary.Free(handle);
        return true;
    }

    private nint TakeContext()
    {
        if (idleContexts.TryPop(out nint context))
            return context;
        var options = new COptions { StructSize = (uint)sizeof(COptions), Threads = threads, Pool = pool };
        int status = contextCreate(&options, &context);
        if (status == 0)
            return context;
        OnnxccException failure = Failure(status, context);
        contextFree(context);
        throw failure;
    }

    private nint Find(string name) => NativeLibrary.TryGetExport(handle, $"onnxcc_{name}", out nint found)
        ? found
        : throw CannotLoad("it is a library, but not one that onnxcc compiled with no --prefix");

    private OnnxccException Failure(int status, nint context) =>
        new((Status)status, Marshal.PtrToStringUTF8(lastError(context))!);

    private OnnxccException CannotLoad(string cause) => new(Status.LoadFailed, $"cannot load {path}: {cause}");
}
