"""The architectures whose latencies are published, rebuilt with random weights."""

import math

import numpy as np

from tac_opt.model import Buffer, Model, Op, Quantization, Subgraph, Tensor

SAME, VALID = 0, 1


class Net:
    def __init__(self, size: int, dtype: str = "float32") -> None:
        self.dtype, self.ops = dtype, []
        self.input = self.tensor((1, size, size, 3))

    def tensor(self, shape, dtype=None, scale=0.05) -> Tensor:
        dtype = dtype or self.dtype
        zero_point = 128 * (dtype == "uint8")
        quantization = None if dtype == "float32" else Quantization.of(scale, zero_point)
        return Tensor(f"t{len(self.ops)}", dtype, tuple(shape), quantization)

    def weights(self, shape, dtype=None, scale=0.05) -> Tensor:
        tensor = self.tensor(shape, dtype, scale)
        spread = 0.05 if tensor.dtype == "float32" else 255

        def load() -> memoryview:
            values = np.random.default_rng(0).uniform(0, spread, shape)
            return memoryview(values.astype(tensor.dtype).tobytes())

        tensor.data = Buffer(tensor.nbytes, load)
        return tensor

    def op(self, kind, inputs, shape, **options) -> Tensor:
        self.ops.append(Op(kind, tuple(inputs), (self.tensor(shape),), options))
        return self.ops[-1].outputs[0]

    def sliding(self, kind, inputs, channels, window, stride, padding, **options) -> Tensor:
        sizes = [
            math.ceil((size - (extent - 1) * (padding == VALID)) / stride)
            for size, extent in zip(inputs[0].shape[1:3], window, strict=True)
        ]
        options |= {"stride_h": stride, "stride_w": stride, "padding": padding}
        return self.op(kind, inputs, (1, *sizes, channels), **options)

    def bias(self, channels) -> Tensor:
        return self.weights((channels,), None if self.dtype == "float32" else "int32", 0.0025)

    def conv(self, x, channels, window=1, stride=1, padding=SAME) -> Tensor:
        window = (window, window) if isinstance(window, int) else window
        inputs = [x, self.weights((channels, *window, x.shape[3])), self.bias(channels)]
        return self.sliding("CONV_2D", inputs, channels, window, stride, padding)

    def convs(self, x, *layers) -> Tensor:
        for layer in layers:
            x = self.conv(x, *layer)
        return x

    def depthwise(self, x, stride) -> Tensor:
        channels = x.shape[3]
        inputs = [x, self.weights((1, 3, 3, channels)), self.bias(channels)]
        return self.sliding(
            "DEPTHWISE_CONV_2D", inputs, channels, (3, 3), stride, SAME, depth_multiplier=1
        )

    def pool(self, x, kind="MAX", size=3, stride=2, padding=VALID) -> Tensor:
        window = {"filter_height": size, "filter_width": size}
        return self.sliding(
            f"{kind}_POOL_2D", [x], x.shape[3], (size, size), stride, padding, **window
        )

    def smooth(self, x) -> Tensor:
        return self.pool(x, "AVERAGE", stride=1, padding=SAME)

    def join(self, *parts) -> Tensor:
        shape = (*parts[0].shape[:3], sum(part.shape[3] for part in parts))
        return self.op("CONCATENATION", parts, shape, axis=3)

    def residual(self, x, *branches) -> Tensor:
        update = self.conv(self.join(*branches), x.shape[3])
        scaled = self.op("MUL", [update, self.weights((1,))], x.shape)
        return self.op("ADD", [x, scaled], x.shape)

    def classify(self, x, project=True) -> Model:
        x = self.pool(x, "AVERAGE", x.shape[1], 1)
        x = self.conv(x, 1001) if project else x
        x = self.op("RESHAPE", [x, Tensor.constant("shape", np.int32([1, 1001]))], (1, 1001))
        x = self.op("SOFTMAX", [x], x.shape, beta=1.0)
        return Model([Subgraph("main", self.ops, [self.input], [x])])


def mobilenet_v1(dtype: str = "float32") -> Model:
    n = Net(224, dtype)
    x = n.conv(n.input, 32, 3, 2)
    for channels in [64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]:
        x = n.conv(n.depthwise(x, 2 if 64 < channels != x.shape[3] else 1), channels)
    return n.classify(x)


def squeezenet() -> Model:
    n = Net(224)
    x = n.pool(n.conv(n.input, 96, 7, 2))
    for number, squeezed in enumerate([16, 16, 32, 32, 48, 48, 64, 64]):
        x = n.conv(x, squeezed)
        x = n.join(n.conv(x, 4 * squeezed), n.conv(x, 4 * squeezed, 3))
        x = n.pool(x) if number in (2, 6) else x
    return n.classify(n.conv(x, 1001), project=False)


ROW, COLUMN, SHRINK = (1, 7), (7, 1), (3, 2, VALID)


def resnet_50(size: int, dtype: str) -> Model:
    n = Net(size, dtype)
    x = n.pool(n.conv(n.input, 64, 7, 2), padding=SAME)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == blocks - 1 and width < 512 else 1  # as in TF-Slim
            update = n.convs(x, (width,), (width, 3, stride), (4 * width,))
            if stride > 1:
                x = n.pool(x, size=1, padding=SAME)
            x = n.op("ADD", [x if block else n.conv(x, 4 * width), update], update.shape)
    return n.classify(x)


def inception_v4(dtype: str = "float32") -> Model:
    n = Net(299, dtype)
    c, convs = n.conv, n.convs
    x = convs(n.input, (32, *SHRINK), (32, 3, 1, VALID), (64, 3))
    x = n.join(n.pool(x), c(x, 96, *SHRINK))
    last = (96, 3, 1, VALID)
    x = n.join(convs(x, (64,), last), convs(x, (64,), (64, ROW), (64, COLUMN), last))
    x = n.join(c(x, 192, *SHRINK), n.pool(x))
    for _ in range(4):
        deep = convs(x, (64,), (96, 3), (96, 3))
        x = n.join(c(x, 96), convs(x, (64,), (96, 3)), deep, c(n.smooth(x), 96))
    x = n.join(c(x, 384, *SHRINK), convs(x, (192,), (224, 3), (256, *SHRINK)), n.pool(x))
    for _ in range(7):
        short = convs(x, (192,), (224, ROW), (256, COLUMN))
        deep = convs(x, (192,), (192, COLUMN), (224, ROW), (224, COLUMN), (256, ROW))
        x = n.join(c(x, 384), short, deep, c(n.smooth(x), 128))
    deep = convs(x, (256,), (256, ROW), (320, COLUMN), (320, *SHRINK))
    x = n.join(convs(x, (192,), (192, *SHRINK)), deep, n.pool(x))
    for _ in range(3):
        stems = c(x, 384), convs(x, (384,), (448, (3, 1)), (512, (1, 3)))
        forks = [c(stem, 256, window) for stem in stems for window in ((1, 3), (3, 1))]
        x = n.join(c(x, 256), *forks, c(n.smooth(x), 256))
    return n.classify(x)


def inception_resnet_v2() -> Model:
    n = Net(299)
    c, convs = n.conv, n.convs
    x = n.pool(convs(n.input, (32, *SHRINK), (32, 3, 1, VALID), (64, 3)))
    x = n.pool(convs(x, (80,), (192, 3, 1, VALID)))
    deep = convs(x, (64,), (96, 3), (96, 3))
    x = n.join(c(x, 96), convs(x, (48,), (64, 5)), deep, c(n.smooth(x), 64))
    for _ in range(10):
        x = n.residual(x, c(x, 32), convs(x, (32,), (32, 3)), convs(x, (32,), (48, 3), (64, 3)))
    x = n.join(c(x, 384, *SHRINK), convs(x, (256,), (256, 3), (384, *SHRINK)), n.pool(x))
    for _ in range(20):
        x = n.residual(x, c(x, 192), convs(x, (128,), (160, ROW), (192, COLUMN)))
    shallow = [convs(x, (256,), (channels, *SHRINK)) for channels in (384, 288)]
    x = n.join(*shallow, convs(x, (256,), (288, 3), (320, *SHRINK)), n.pool(x))
    for _ in range(10):
        x = n.residual(x, c(x, 192), convs(x, (192,), (224, (1, 3)), (256, (3, 1))))
    return n.classify(c(x, 1536))
