"""Seeded random models."""

import numpy as np

from tests.support import parse


def random_graph(seed):
    """A few blocks of the kinds that segmentation models are made of."""
    random = np.random.default_rng(seed)
    lines, weights, count = [], {}, iter(range(10**6))

    def weight(values):
        weights[name := f"w{next(count)}"] = values
        return name

    def op(text):
        name = f"t{next(count)}"
        lines.append(f"{name} = {text}")
        return name

    def conv(x, inputs, outputs, size=3, group=1):
        kernel = (
            random.normal(size=(outputs, inputs // group, size, size)) / np.sqrt(inputs // group * size**2)
        ).astype("f")
        kernel *= random.uniform(0.2, 2, (outputs, 1, 1, 1))
        kernel[0] *= random.random() > 0.3  # a dead channel
        bias = f", {weight(random.normal(0, 0.2, outputs).astype('f'))}" if random.random() < 0.7 else ""
        return op(f"Conv<pads={[size // 2] * 4}, group={group}>({x}, {weight(kernel)}{bias})")

    def act(x):
        six = f"{weight(np.float32(0))}, {weight(np.float32(6))}"
        return op(
            random.choice([f"Relu({x})", f"HardSwish({x})", f"Clip({x}, {six})", f"LeakyRelu({x})", f"Relu({x})"])
        )

    def ints(*values):
        return weight(np.array(values, np.int64))

    def up(x, mode):
        return op(f'Resize<mode="{mode}">({x}, , {weight(np.float32([1, 1, 2, 2]))})')

    def tokens(x, c):
        flat = op(f"Transpose<perm=[0,2,1]>({op(f'Reshape({x}, {ints(0, c, -1)})')})")
        mixed = op(f"Add({op(f'MatMul({flat}, {weight((c, c))})')}, {weight(random.normal(0, 0.1, c).astype('f'))})")
        if random.random() < 0.5:
            keys = op(f"Transpose<perm=[0,2,1]>({mixed})")
            scores = op(f"Mul({op(f'MatMul({flat}, {keys})')}, {weight(np.float32(0.1))})")
            attention = op(f"Softmax({scores})")
            mixed = op(f"Add({op(f'MatMul({attention}, {flat})')}, {mixed})")
        return op(f"Reshape({op(f'Transpose<perm=[0,2,1]>({mixed})')}, {ints(0, c, 16, 16)})")

    def pool(x):
        kind = random.choice(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,"])
        return op(f"{kind}kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>({x})")

    def excite(x, c):
        squeezed = conv(op(f"GlobalAveragePool({x})"), c, c, 1)
        return op(f"Mul({x}, {op(f'Sigmoid({squeezed})')})")

    def halves(x, c):
        lines.append(f"{x}a, {x}b = Split<axis=1>({x})")
        return op(f"Concat<axis=1>({x}b, {act(conv(x + 'a', c // 2, c // 2))})")

    channels = int(random.choice([8, 12, 16]))
    blocks = [
        lambda x, c: act(conv(x, c, c)),
        lambda x, c: op(f"Relu({op(f'Add({conv(act(conv(x, c, c)), c, c)}, {x})')})"),
        lambda x, c: conv(act(conv(act(conv(x, c, 24, 1)), 24, 24, group=24)), 24, c, 1),
        excite,
        lambda x, c: conv(
            op(f"Concat<axis=1>({up(act(conv(pool(x), c, c)), random.choice(['nearest', 'linear']))}, {x})"),
            2 * c,
            c,
            1,
        ),
        lambda x, c: op(f"ConvTranspose<strides=[2,2]>({pool(x)}, {weight((c, c, 2, 2))})"),
        lambda x, c: op(
            f"Add({op(f'Mul({act(conv(x, c, c))}, {weight(np.float32(-1.5))})')}, {weight(np.float32(0.3))})"
        ),
        lambda x, c: conv(x, c, c, group=2),
        lambda x, c: op(f"PRelu({conv(x, c, c)}, {weight(random.uniform(-0.3, 1.1, (c, 1, 1)).astype('f'))})"),
        lambda x, c: conv(op(f"Softmax<axis=1>({conv(x, c, 10)})"), 10, c),
        tokens,
        halves,
    ]
    x = act(conv("x", 3, channels))
    for block in random.choice(len(blocks), random.integers(2, 5)):
        x = blocks[block](x, channels)
    lines.append(f"y = Identity({up(conv(x, channels, 4, 1), 'linear')})")
    return parse(f"(float[{random.integers(1, 3)},3,16,16] x) => (float y)", "\n".join(lines), seed=seed, **weights)


def folded_skips(share, attributes="pads=[1,1,1,1]", layers=4):
    """Blocks as RepVGG deploys them. `share` times the identity lies in small weights, with unequal channels."""
    random, weights, lines = np.random.default_rng(0), {}, ["c0 = Conv(x, stem) x0 = Relu(c0)"]
    for n in range(layers):
        weights[f"w{n}"] = random.normal(0, 0.01, (32, 32, 3, 3)).astype("f")
        weights[f"w{n}"][:, :, 1, 1] += share * np.diag(random.uniform(0.95, 1.05, 32))
        lines.append(f"c{n + 1} = Conv<{attributes}>(x{n}, w{n}) x{n + 1} = Relu(c{n + 1})")
    body = f"{' '.join(lines)} y = Conv(x{layers}, head)"
    return parse("(float[1,32,32,32] x) => (float y)", body, stem=(32, 32, 1, 1), head=(8, 32, 1, 1), **weights)
