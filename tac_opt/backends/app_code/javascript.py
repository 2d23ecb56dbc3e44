"""For LiteRT.js. A browser does not name the chip, so every phone takes the same route."""

from urllib.parse import quote

from tac_opt.backends.app_code.choices import App
from tac_opt.backends.app_code.writing import code

_FLOAT32 = '  const gpuOptions = { precision: "fp32" };'
_FLOAT16 = """\
  // On a device without this feature, "fp16" may give wrong outputs and no error.
  const half = litert.getWebGpuDevice().features.has("shader-f16");
  const gpuOptions = { precision: half ? "fp16" : "fp32" };"""
_TRIAL = """\
  // Without JSPI, a step on the CPU after the GPU throws, but only in a run.
  const arrays = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };
  for (const entry of jspi ? [] : Object.values(made.signatures)) {
    const zeros = entry.getInputDetails().map(({ dtype, shape }) =>
      new litert.Tensor(new arrays[dtype](shape.reduce((a, b) => a * b, 1)), shape));
    for (const tensor of [...await entry.run(zeros), ...zeros]) tensor.delete();
  }"""


def web(app: App) -> str:
    first, url = app.default[0], f'"{quote(app.file, safe="", errors="replace")}"'
    header = [
        'import * as litert from "@litertjs/core";',
        'const wasm = "/node_modules/@litertjs/core/wasm/";  // wherever you serve it',
    ]
    if first.accelerators:
        # No build has both JSPI and threads, so the fallback has one thread.
        return code(
            *header,
            'const jspi = await litert.supportsFeature("jspi");',
            "await litert.loadLiteRt(wasm, { jspi });",
            f"const load = (options) => litert.loadAndCompile({url}, options);",
            "async function onGpu() {  // throws if the browser has no WebGPU device",
            _FLOAT32 if app.in_float32 else _FLOAT16,
            '  const made = await load({ accelerator: "webgpu", gpuOptions });',
            _TRIAL,
            "  return made;",
            "}",
            'const model = await onGpu().catch(() => load({ accelerator: "wasm" }));',
        )
    if first.threads == 1:
        return code(
            *header,
            "await litert.loadLiteRt(wasm);",
            f'const model = await litert.loadAndCompile({url}, {{ accelerator: "wasm" }});',
        )
    return code(
        *header,
        'const threads = crossOriginIsolated && await litert.supportsFeature("relaxedSimd");',
        "await litert.loadLiteRt(wasm, { threads });",
        f"const model = await litert.loadAndCompile({url}, {{",
        f'  accelerator: "wasm", cpuOptions: {{ numThreads: threads ? {first.threads} : 1 }},',
        "});",
    )
