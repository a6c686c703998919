// A plain program, so that it builds without NuGet. It takes the folder of the test models, which
// are described with their answers in tests/bindings/shared.py.
using System.Runtime.CompilerServices;
using Onnxcc;

using var model = Load("shared.so", threads: 2);
DescribesPorts();
TakesDefaultsOptionalsAndEmptyValues();
PassesEveryElementType();
PassesStrings();
ReportsErrors();
var kept = model.Run(Feeds(1, 0, 1));
LoadsAReplacedFileAnew();
IsDisposedWhileThreadsRunIt();
OutputsOutliveTheirModel(kept);
Console.WriteLine("passed");

void DescribesPorts()
{
    var inputs = model.Inputs;
    Check(inputs[0] is { Name: "x", Type: ElementType.Float32, Shape: [-1, 3], AxisNames: ["n", ""] });
    Check(!inputs[0].IsOptional && inputs[2].HasDefault && inputs[3].IsSequence);
    Check(inputs[4] is { Name: "größe", IsOptional: true });
}

void TakesDefaultsOptionalsAndEmptyValues()
{
    Check(Total(RunWith("scale", Tensor.Create([1f]))) == 16);
    Check(RunWith("größe", Tensor.Create<byte>([200], 1))["echo"].AsTensor().Bytes is [200]);
    Check(model.Run(Feeds())["picked"].AsTensor().Shape is [0, 3]);
    Check(RunWith("pieces", new Sequence())["longer"].AsSequence().Items.Count == 1);
}

void PassesEveryElementType()
{
    using var types = Load("types.so");
    var inputs = new Dictionary<string, Tensor>();
    foreach (Port port in types.Inputs)
    {
        Check(port.Name.Replace("_", "") == port.Type.ToString().ToLowerInvariant());
        int width = (int)port.Shape![0];
        inputs[port.Name] = Tensor.FromBytes(port.Type, [.. Enumerable.Repeat<byte>(1, width * width)], width);
    }
    var outputs = types.Run(inputs);
    Check(outputs.Count == Enum.GetValues<ElementType>().Length - 1);
    foreach (var (name, given) in inputs)
        Check(outputs[$"same_{name}"].AsTensor().Bytes.SequenceEqual(given.Bytes));
}

void PassesStrings()
{
    using var strings = Load("strings.so");
    string[] words = ["größer", "", "a\0b"];
    byte[][] raw = [[255], []];
    var outputs = strings.Run(new Dictionary<string, Value>
    {
        ["x"] = Tensor.Create(words, 3),
        ["items"] = new Sequence(Tensor.Create(raw, 2), Tensor.Create(Array.Empty<string>(), 0)),
    });
    Check(outputs["code"].AsTensor().AsSpan<long>() is [2, 3, -1]);
    Check(outputs["chosen"].AsTensor().ToStrings()[1] == "none");
    var longer = outputs["longer"].AsSequence().Items;
    Check(longer[0].ToByteStrings() is [[255], []] && longer[1].Length == 0);
    Check(longer[2].ToStrings().SequenceEqual(words));
    Throws<ArgumentException>(() => Tensor.Create(words, 2));
    Throws<InvalidOperationException>(() => outputs["code"].AsTensor().ToStrings());
}

void ReportsErrors()
{
    var integers = Tensor.Create([1, 2, 3], 1, 3);
    Fails(Status.RunFailed, "out of range", () => model.Run(Feeds(2)));
    Fails(Status.InvalidInput, "'größe' must be uint8", () => RunWith("größe", integers));
    Fails(Status.InvalidInput, "no input 'z'", () => RunWith("z", integers));
    Fails(Status.InvalidInput, "'x' is missing", () => model.Run(new Dictionary<string, Tensor>()));
    Fails(Status.InvalidArgument, "thread count", () => Load("shared.so", -1));
    foreach (string[] refusal in File.ReadLines(Path.Join(args[0], "wrong/refusals.txt")).Select(line => line.Split('\t')))
        Fails(Status.LoadFailed, refusal[1], () => Load($"wrong/{refusal[0]}"));
    Fails(Status.LoadFailed, "no --prefix", () => Load("prefixed.so"));
    Throws<InvalidOperationException>(() => integers.ToArray<float>());
    Throws<ArgumentException>(() => Tensor.Create([1], 4));
    Throws<ArgumentException>(() => Tensor.Create([1], -1, -1));
    Throws<ArgumentException>(() => Tensor.Create<int>([], 1L << 32, 1L << 32));
    Check(Total(model.Run(Feeds(1))) == 14);
}

void LoadsAReplacedFileAnew()
{
    string path = Path.Combine(args[0], "replaced-csharp.so");
    File.Copy(Path.Combine(args[0], "shared.so"), path);
    using var first = Load("replaced-csharp.so");
    File.Delete(path);
    File.Copy(Path.Combine(args[0], "digits.so"), path);
    using var second = Load("replaced-csharp.so");
    Check(first.Inputs.Count == 5 && second.Inputs.Count == 1);
}

void IsDisposedWhileThreadsRunIt()
{
    using var runs = new SemaphoreSlim(0);
    void RunUntilDisposed(int count) => Throws<ObjectDisposedException>(() =>
    {
        for (; ; runs.Release())
            Check(Total(model.Run(Feeds(new long[count]))) == 4 * count);
    });
    List<Thread> threads = [.. Enumerable.Range(1, 4).Select(count => new Thread(() => RunUntilDisposed(count)))];
    threads.ForEach(thread => thread.Start());
    for (int i = 0; i < 400; i++)
        runs.Wait();
    model.Dispose();
    threads.ForEach(thread => thread.Join());
    Check(!File.ReadAllText("/proc/self/maps").Contains("/shared.so"));
}

void OutputsOutliveTheirModel(IReadOnlyDictionary<string, Value> outputs)
{
    Check(outputs["picked"].AsTensor().Shape is [3, 3]);
    Check(outputs["picked"].AsTensor().AsSpan<float>() is [-8, 10, 12, 2, -4, 6, -8, 10, 12]);
    Check(outputs["positive"].AsTensor().AsSpan<bool>() is [false, true, true, true, false, ..]);
    Check(outputs["halves"].AsTensor().AsSpan<Half>().SequenceEqual([Half.One, Half.Zero, Half.One]));
    var longer = outputs["longer"].AsSequence().Items;
    Check(longer[0].AsSpan<int>() is [7, 8] && longer[1].AsSpan<int>() is [1, 0, 1]);
    Check(Total(outputs) == 32 && !outputs.ContainsKey("echo"));
}

Model Load(string name, int threads = 0) => new(Path.Combine(args[0], name), threads);

IReadOnlyDictionary<string, Value> RunWith(string name, Value value) =>
    model.Run(new Dictionary<string, Value>(Feeds(1, 0, 1)) { [name] = value });

static Dictionary<string, Value> Feeds(params long[] ids) => new()
{
    ["x"] = Tensor.Create<float>([1, -2, 3, -4, 5, 6], 2, 3),
    ["ids"] = Tensor.Create(ids, ids.Length),
    ["pieces"] = new Sequence(Tensor.Create([7, 8], 2)),
};

static double Total(IReadOnlyDictionary<string, Value> outputs) =>
    outputs["total"].AsTensor().AsSpan<double>()[0];

static void Check(bool holds, [CallerArgumentExpression(nameof(holds))] string claim = "")
{
    if (!holds)
        throw new Exception($"false: {claim}");
}

static T Throws<T>(Action action) where T : Exception
{
    try
    {
        action();
    }
    catch (T error)
    {
        return error;
    }
    throw new Exception($"no {typeof(T)} was thrown");
}

static void Fails(Status status, string text, Action action)
{
    var error = Throws<OnnxccException>(action);
    Check(error.Status == status && error.Message.Contains(text), $"{status}, {text}: {error}");
}
