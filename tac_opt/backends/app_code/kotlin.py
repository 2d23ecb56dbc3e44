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
        has_npu and "val env = Environment.create(context, BuiltinNpuAcceleratorProvider(context))",
        has_npu
        and "val libraries = File(context.applicationInfo.nativeLibraryDir).list().orEmpty()",
        *_loader(
            app,
            "threads: Int, vararg wanted: Accelerator",
            "wanted.isEmpty()",
            # Without its libraries, asking for the NPU silently gives the CPU.
            has_npu
            and '  if (Accelerator.NPU in wanted) check(libraries.any { "LiteRtDispatch" in it })',
            "  val options = CompiledModel.Options(*wanted, Accelerator.CPU)",
            "  options.cpuOptions = CompiledModel.CpuOptions(numThreads = threads)",
            app.uses("GPU") and f"  val precision = {precision}",
            app.uses("GPU")
            and "  options.gpuOptions = CompiledModel.GpuOptions(precision = precision)",
            f"  CompiledModel.create(context.assets, {_text(app.file)}, options"
            f"{', env' * has_npu})",
        ),
        _choosing(app, "model", load),
    )


def interpreter(app: App) -> str:
    has_gpu, allowed = app.uses("GPU"), str(not app.in_float32).lower()
    return code(
        f"val file = context.assets.openFd({_text(app.file)}).use {{",
        "  FileInputStream(it.fileDescriptor).channel",
        "    .map(FileChannel.MapMode.READ_ONLY, it.startOffset, it.declaredLength)",
        "}",
        *_loader(
            app,
            f"threads: Int{', gpu: Boolean = false' * has_gpu}",
            "!gpu",
            "  val options = Interpreter.Options().setNumThreads(threads)",
            has_gpu
            and code(
                "  if (gpu) check(CompatibilityList().use { it.isDelegateSupportedOnThisDevice })",
                f"  val wanted = GpuDelegateFactory.Options().setPrecisionLossAllowed({allowed})",
                app.needs_opencl
                and "    .setForceBackend(GpuDelegateFactory.Options.GpuBackend.OPENCL)",
                "  if (gpu) options.addDelegateFactory(GpuDelegateFactory(wanted))",
            ),
            "  Interpreter(file, options)",
        ),
        _choosing(
            app,
            "interpreter",
            lambda c: f"load({c.threads}{', gpu = true' * bool(c.accelerators)})",
        ),
    )


def mediapipe(app: App) -> str:
    return code(
        "// Put your task in the place of ImageClassifier.",
        *_loader(
            app,
            "delegate: Delegate",
            "delegate == Delegate.CPU",
            f"  val base = BaseOptions.builder().setModelAssetPath({_text(app.file)})",
            "  val options = ImageClassifier.ImageClassifierOptions.builder()",
            "    .setBaseOptions(base.setDelegate(delegate).build())",
            "  ImageClassifier.createFromOptions(context, options.build())",
        ),
        _choosing(app, "task", lambda c: f"load(Delegate.{'GPU' if c.accelerators else 'CPU'})"),
    )


def _has_accelerator(app: App) -> bool:
    return any(choice.accelerators for choice in app.choices)


def _loader(app: App, parameters: str, is_cpu: str, *body: str | bool) -> list[str | bool]:
    """A function that gives null where an accelerator fails."""
    if not _has_accelerator(app):
        return [f"fun load({parameters}) = run {{", *body, "}"]
    end = f"}}.getOrElse {{ if ({is_cpu}) throw it else null }}"
    return [f"fun load({parameters}) = runCatching {{", *body, end]


def _choosing(app: App, name: str, load: Callable[[Choice], str]) -> str:
    def tries(route: Route) -> str:
        return " ?: ".join(map(load, route))

    is_loaded = "!!" * _has_accelerator(app)
    if not app.branches:
        return f"val {name} = {tries(app.default)}{is_loaded}"
    return code(
        f'val {name} = when (if (Build.VERSION.SDK_INT >= 31) Build.SOC_MODEL else "") {{',
        *(f"  {', '.join(map(_text, socs))} -> {tries(route)}" for socs, _, route in app.branches),
        f"  else -> {tries(app.default)}",
        f"}}{is_loaded}",
    )


def _text(text: str) -> str:
    def escape(character: str) -> str:
        units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        return "".join(f"\\u{unit}" for unit in units)

    return quoted(text, escape, "$")
