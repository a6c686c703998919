import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Map;
import onnxcc.Model;
import onnxcc.OnnxccException;
import onnxcc.Tensor;

/** Loads a library as an app does, then one that does not exist, and then forgets a model. */
public final class ByName {
  public static void main(String[] arguments) throws Exception {
    try (Model model = Model.loadLibrary(arguments[0])) {
      var outputs = model.run(Map.of("x", Tensor.of(new float[] {1.5f, -2.5f}, 2)));
      System.out.println(Arrays.toString(outputs.get("y").asTensor().toFloatArray()));
    }
    try {
      Model.loadLibrary("absent").close();
    } catch (OnnxccException error) {
      System.out.println(error.status());
    }
    Model.loadLibrary(arguments[0]);
    for (int tries = 0; tries < 500 && isMapped(arguments[0]); tries++) {
      System.gc();
      Thread.sleep(20);
    }
    System.out.println(isMapped(arguments[0]) ? "kept" : "unloaded");
  }

  private static boolean isMapped(String name) throws Exception {
    return Files.readString(Path.of("/proc/self/maps")).contains("/lib" + name + ".so");
  }
}
