"""For iOS. Its system does not name the chip, so every phone takes the same route."""

from collections.abc import Callable

from tac_opt.backends.app_code.choices import App, Choice, Route
from tac_opt.backends.app_code.writing import code, quoted


def interpreter(app: App) -> str:
    has_gpu = app.on_any_chip.uses("GPU")

    def load(choice: Choice) -> str:
        delegates = "MetalDelegate(options: metal)" * bool(choice.accelerators)
        return f"load(threads: {choice.threads}, [{delegates}])"

    return code(
        "import TensorFlowLite",
        _path(app),
        "func load(threads: Int, _ delegates: [Delegate]) throws -> Interpreter {",
        "  var options = Interpreter.Options()",
        "  options.threadCount = threads",
        "  options.isXNNPackEnabled = delegates.isEmpty",
        "  let made = try Interpreter(",
        "    modelPath: path, options: options, delegates: delegates)",
        "  try made.allocateTensors()",
        "  return made",
        "}",
        has_gpu and "var metal = MetalDelegate.Options()",
        has_gpu and f"metal.isPrecisionLossAllowed = {str(not app.in_float32).lower()}",
        f"let interpreter = {_tries(app.default, load)}",
    )


def mediapipe(app: App) -> str:
    tries = _tries(app.default, lambda c: f"load(.{'GPU' if c.accelerators else 'CPU'})")
    return code(
        "import MediaPipeTasksVision  // Put your task in the place of ImageClassifier.",
        _path(app),
        "func load(_ delegate: Delegate) throws -> ImageClassifier {",
        "  let options = ImageClassifierOptions()",
        "  options.baseOptions.modelAssetPath = path",
        "  options.baseOptions.delegate = delegate",
        "  return try ImageClassifier(options: options)",
        "}",
        f"let task = {tries}",
    )


def _path(app: App) -> str:
    name = quoted(app.file, lambda character: f"\\u{{{ord(character):x}}}")
    return f"let path = Bundle.main.path(forResource: {name}, ofType: nil)!"


def _tries(route: Route, load: Callable[[Choice], str]) -> str:
    return "try " + "\n  ?? ".join([*(f"(try? {load(c)})" for c in route[:-1]), load(route[-1])])
