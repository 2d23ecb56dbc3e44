"""For Android."""

from collections.abc import Callable

from tac_opt.backends.app_code.choices import App, Choice, Route
from tac_opt.backends.app_code.writing import code, quoted


def compiled_model(app: App) -> str:
    has_npu = app.uses("NPU")
    precision = f"CompiledModel.GpuOptions.Precision.{'FP32' if app.in_float32 else 'FP16'}"

    def load(choice: Choice) -> str:
        wanted = "".join(f", Accelerator.{kind}" for kind in choice.accelerators)
        return f"load({choice.threads}{wanted})"

    return code(
        has_npu and "val npu = BuiltinNpuAcceleratorProvider(context)",
        has_npu and "val env = Environment.create(context, npu)",
        has_npu and "val libraries = File(npu.getLibraryDir()).list().orEmpty()",
        "fun load(threads: Int, vararg wanted: Accelerator): CompiledModel {",
        has_npu and "  // Without its libraries, asking for the NPU silently gives the CPU.",
        has_npu and "  if (Accelerator.NPU in wanted)",
        has_npu and '    check(libraries.any { it.startsWith("libLiteRtDispatch") })',
        "  val options = CompiledModel.Options(*wanted, Accelerator.CPU)",
        "  options.cpuOptions = CompiledModel.CpuOptions(numThreads = threads)",
        app.uses("GPU") and f"  val precision = {precision}",
        app.uses("GPU")
        and "  options.gpuOptions = CompiledModel.GpuOptions(precision = precision)",
        f"  return CompiledModel.create(context.assets, {_text(app.file)}, options"
        f"{', env' * has_npu})",
        "}",
        _choosing(app, "model", load),
    )


def interpreter(app: App) -> str:
    has_gpu, allowed = app.uses("GPU"), str(not app.in_float32).lower()
    return code(
        f"val file = context.assets.openFd({_text(app.file)}).use {{",
        "  FileInputStream(it.fileDescriptor).channel",
        "    .map(FileChannel.MapMode.READ_ONLY, it.startOffset, it.declaredLength)",
        "}",
        f"fun load(threads: Int{', gpu: Boolean = false' * has_gpu}): Interpreter {{",
        "  val options = Interpreter.Options().setNumThreads(threads)",
        has_gpu
        and code(
            "  if (gpu) {",
            "    check(CompatibilityList().use { it.isDelegateSupportedOnThisDevice })",
            f"    val wanted = GpuDelegateFactory.Options().setPrecisionLossAllowed({allowed})",
            app.needs_opencl
            and "      .setForceBackend(GpuDelegateFactory.Options.GpuBackend.OPENCL)",
            "    options.addDelegateFactory(GpuDelegateFactory(wanted))",
            "  }",
        ),
        "  return Interpreter(file, options)",
        "}",
        _choosing(
            app,
            "interpreter",
            lambda c: f"load({c.threads}{', gpu = true' * bool(c.accelerators)})",
        ),
    )


def mediapipe(app: App) -> str:
    return code(
        "// Put your task in the place of ImageClassifier.",
        "fun load(delegate: Delegate): ImageClassifier {",
        f"  val base = BaseOptions.builder().setModelAssetPath({_text(app.file)})",
        "  val options = ImageClassifier.ImageClassifierOptions.builder()",
        "    .setBaseOptions(base.setDelegate(delegate).build())",
        "  return ImageClassifier.createFromOptions(context, options.build())",
        "}",
        _choosing(app, "task", lambda c: f"load(Delegate.{'GPU' if c.accelerators else 'CPU'})"),
    )


def _choosing(app: App, name: str, load: Callable[[Choice], str]) -> str:
    def tries(route: Route, indent: str) -> str:
        caught = [f"runCatching {{ {load(choice)} }}.getOrNull()" for choice in route[:-1]]
        return f"\n{indent}?: ".join([*caught, load(route[-1])])

    if not app.branches:
        return f"val {name} = {tries(app.default, '  ')}"
    branches = [
        f"  // {', '.join(map(_text, profiles))}\n"
        f"  {', '.join(map(_text, socs))} -> {tries(route, '    ')}"
        for socs, profiles, route in app.branches
    ]
    return code(
        f'val {name} = when (if (Build.VERSION.SDK_INT >= 31) Build.SOC_MODEL else "") {{',
        *branches,
        f"  else -> {tries(app.default, '    ')}",
        "}",
    )


def _text(text: str) -> str:
    def escape(character: str) -> str:
        units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        return "".join(f"\\u{unit}" for unit in units)

    return quoted(text, escape, "$")
