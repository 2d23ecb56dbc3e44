"""What users of the first release (commit 65c5f6f) rely on. Later releases pass it unchanged.

The tests use only what that release's manual names. They allow new fields, baselines and rewrites,
always name a profile, and pin numbers only under `tac`, whose prices are upstream's and stay.

The release wrote the files in `format_1/`. They are never regenerated: a new format gets a new
folder. In that folder, it ran:

    tac-opt profiles tac > tac.toml
    tac-opt profiles phone > phone.toml
    tac-opt solve input.tflite --profile tac --filters filters.pbtxt --pin index:1=GPU -o export
    tac-opt measure input.tflite -o costs.json --input-shape rows=3,4
    tac-opt measure input.tflite -o costs.json --input-shape rows=3,4 --vela --merge
    tac-opt explain input.tflite --profile extends.toml --filters filters.pbtxt --pin index:1=GPU
        --costs costs.json --calibration samples.npz --max-error 0.002
        --op head/sum --op body/neg --op 2 --json plan.json

`input.tflite` is from its `model_bytes`, with random weights. The signature `step` has an int8
convolution, a sum that lasts between calls and a constant output; `peek` has an open batch size.
`outputs.npz` holds two calls of its `Runner` on `inputs.npz`. `extends.toml` and `filters.pbtxt`
follow its manual. The GPU was SwiftShader, and `samples.npz`, eight random images, is not kept.
"""
