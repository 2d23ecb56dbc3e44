"""Runs an app's JavaScript on the real LiteRT.js, in Chromium, served from the loopback address."""

import base64
import json
import re
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from playwright.sync_api import Browser, Error, sync_playwright

PACKAGES = Path(__file__).resolve().parent.parent / ".venv/litertjs/node_modules"
SOFTWARE_GPU = ("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader")

# What a page must lose to be like a browser that lacks the feature.
_REMOVALS = {
    "jspi": "delete WebAssembly.Suspending; delete WebAssembly.promising;",
    "webgpu": "delete Navigator.prototype.gpu;",
    "adapter": "GPU.prototype.requestAdapter = async () => null;",
}
_IMPORTS = {
    f"@litertjs/{name}": f"/node_modules/@litertjs/{name}/dist/index.js"
    for name in ("core", "wasm-utils")
}
_PAGE = f"""<!doctype html><link rel="icon" href="data:,">
<script type="importmap">{json.dumps({"imports": _IMPORTS})}</script>"""
_RUN = """async (calls) => {
  const { model } = await import("/app.js"), { Tensor } = await import("@litertjs/core");
  const arrays = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };
  const results = [];
  for (const [key, inputs] of calls) {
    const runner = key === null ? model : model.signatures[key], tensors = {}, outputs = {};
    for (const [name, [dtype, shape, bytes]] of Object.entries(inputs)) {
      tensors[name] = new Tensor(new arrays[dtype](Uint8Array.fromBase64(bytes).buffer), shape);
    }
    for (const [name, tensor] of Object.entries(await runner.run(tensors))) {
      const { buffer, byteOffset, byteLength } = await tensor.data();
      const bytes = new Uint8Array(buffer, byteOffset, byteLength).toBase64();
      outputs[name] = [tensor.type.dtype, [...tensor.type.layout.dimensions], bytes];
    }
    results.push(outputs);
  }
  const { accelerator, cpuOptions, gpuOptions } = model.options;
  return [results, accelerator, cpuOptions.numThreads, gpuOptions.precision];
}"""
_DONE = "The run has ended."
# `evaluate` has no time limit, and some files send LiteRT.js into an endless loop.
_START = f"""(calls) => void setTimeout(async () => {{
  window.found = await ({_RUN})(calls).catch((error) => String(error));
  console.log("{_DONE}");
}})"""

Arrays = Mapping[str, np.ndarray]


class PageError(Exception):
    """The app's code or its model threw, or did not finish."""


@dataclass
class Visit:
    outputs: list[dict[str, np.ndarray]]  # of each call
    accelerator: str  # for which the model was compiled in the end
    threads: int
    precision: str | None
    build: str  # of the WebAssembly module: jspi, threaded, compat, or empty for the plain one
    log: str

    @property
    def is_whole(self) -> bool:
        """On the GPU. Its `isFullyAccelerated` also counts the ops that XNNPACK takes."""
        return self.accelerator == "webgpu" and "not supported by" not in self.log


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, files: Mapping[str, str | Path], is_isolated: bool, *arguments) -> None:
        self.files, self.is_isolated = files, is_isolated
        super().__init__(*arguments, directory=str(PACKAGES))

    def do_GET(self) -> None:
        if (found := self.files.get(unquote(self.path))) is None:
            self.path = self.path.removeprefix("/node_modules")
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Type", "text/html" if self.path == "/" else "text/javascript")
        self.end_headers()
        self.wfile.write(found.encode() if isinstance(found, str) else found.read_bytes())
        return None

    def end_headers(self) -> None:
        if self.is_isolated:
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
            self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_) -> None:
        pass


@contextmanager
def chromium(flags: tuple[str, ...] = SOFTWARE_GPU) -> Iterator[Browser]:
    """It can resolve no name, so a page reaches nothing but its own server."""
    flags = (*flags, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as browser,
    ):
        yield browser


def visit(
    browser: Browser,
    code: str,
    file: Path,
    calls: list[tuple[str | None, Arrays]],
    lacks: tuple[str, ...] = (),
    is_isolated: bool = False,
    seconds: float = 300,
) -> Visit:
    """Runs `code` as a module, and calls the `model` that it makes, by signature or with None."""
    files = {"/": _PAGE, "/app.js": f"{code}\nexport {{ model }};", f"/{file.name}": file}
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, files, is_isolated))
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    page, log, requests = browser.new_page(), [], []
    try:
        page.on("console", lambda message: log.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.add_init_script("".join(_REMOVALS[feature] for feature in lacks))
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        sent = [(key, {name: _packed(a) for name, a in inputs.items()}) for key, inputs in calls]
        with page.expect_console_message(lambda m: m.text == _DONE, timeout=1000 * seconds):
            page.evaluate(_START, sent)
        found = page.evaluate("window.found")
    except Error as error:
        raise PageError("\n".join([error.message, *log])) from None
    finally:
        page.close()
        server.shutdown()
        server.server_close()
    if isinstance(found, str):
        raise PageError("\n".join([found, *log]))
    results, *options = found
    outputs = [{name: _unpacked(*array) for name, array in each.items()} for each in results]
    build = re.search(r"litert_wasm_(\w*?)_?internal", " ".join(requests))[1]
    return Visit(outputs, *options, build, "\n".join(log))


def _packed(array: np.ndarray) -> tuple[str, list[int], str]:
    return array.dtype.name, list(array.shape), base64.b64encode(array.tobytes()).decode()


def _unpacked(dtype: str, shape: list[int], text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape)
