using System.Runtime.InteropServices;

namespace Onnxcc;

/// <summary>A library that onnxcc compiled. Any number of threads may run one model at once.</summary>
public sealed class Model : IDisposable
{
    private readonly Library library;
    private readonly List<string> inputNames;
    private volatile bool isDisposed;

    /// <param name="path">The library's file.</param>
    /// <param name="threads">Includes the caller, and is 0 for one per core.</param>
    public Model(string path, int threads = 0)
    {
        library = new Library(path, threads);
        (Inputs, Outputs) = (library.Ports("input"), library.Ports("output"));
        inputNames = [.. Inputs.Select(port => port.Name)];
    }

    public IReadOnlyList<Port> Inputs { get; }

    public IReadOnlyList<Port> Outputs { get; }

    /// <summary>
    /// Gives the outputs as copies, which may outlive the model. An optional output that has no
    /// value is left out.
    /// </summary>
    /// <exception cref="OnnxccException">An input is wrong, or the run failed.</exception>
    public IReadOnlyDictionary<string, Value> Run<T>(IEnumerable<KeyValuePair<string, T>> inputs)
        where T : Value?
    {
        ObjectDisposedException.ThrowIf(isDisposed, this);
        var pins = new List<GCHandle>();
        try
        {
            CValue[] given = [.. Enumerable.Repeat(CValue.None, Inputs.Count)];
            foreach (var (name, value) in inputs)
                given[PositionOf(name)] = CValue.Lend(value, pins);
            var named = new Dictionary<string, Value>();
            foreach (var (port, value) in Outputs.Zip(library.Run(given, Outputs.Count)))
                if (value is not null)
                    named[port.Name] = value;
            return named;
        }
        finally
        {
            pins.ForEach(pin => pin.Free());
        }
    }

    /// <summary>
    /// Frees the threads and workspaces and unloads the library: now, or when the runs under way end.
    /// </summary>
    public void Dispose()
    {
        isDisposed = true;
        library.Dispose();
    }

    private int PositionOf(string name) => inputNames.IndexOf(name) is >= 0 and var position
        ? position
        : throw new OnnxccException(Status.InvalidInput, $"the model has no input '{name}'");
}
