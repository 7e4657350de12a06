"""Models with a known fault, and reading from a report where it was found."""

import numpy as np

from graphs import build, normal, weight


def chain(plant=None, layers=5):
    """Convs with a Relu each. The planted one has a huge weight on an input that is always 0; or
    gives a huge channel that the next layer ignores."""
    weights = {f"w{n}": weight(16, 16, 3, 3, seed=n) * 1.4 for n in range(layers)}
    biases = {f"b{n}": np.zeros(16, np.float32) for n in range(layers)}
    if plant == "weights":
        biases["b1"][0] = -100
        weights["w2"][:, 0, 1, 1] = 300
    elif plant == "result":
        weights["w2"][0] *= 500
        weights["w3"][:, 0] = 0
    nodes = "".join(
        f"conv{n} = Conv<pads = [1, 1, 1, 1]>(a{n}, w{n}, b{n}) a{n + 1} = Relu(conv{n}) "
        for n in range(layers)
    )
    return build(
        f"(float[1, 16, 8, 8] a0) => (float[1, 16, 8, 8] a{layers}) {{ {nodes} }}",
        **weights,
        **biases,
    )


def boxes_and_scores():
    return build(
        """(float[1, 8, 6, 6] x) => (float[1, 12, 6, 6] y) {
            where = Conv(x, w1)
            what = Conv(x, w2)
            unit = Sigmoid(where)
            boxes = Mul(unit, side)
            scores = Sigmoid(what)
            y = Concat<axis = 1>(boxes, scores)
        }""",
        w1=weight(4, 8, 1, 1),
        w2=weight(8, 8, 1, 1),
        side=640.0,
    )


def findings(report):
    return {finding.kind: finding for finding in report.findings}


def ranking(nodes):
    return [n["name"] for n in sorted(nodes, key=lambda n: -(n["own_share"] or 0))]


def uneven_net():
    """Its channels differ so much in range that a search equalizes them."""
    gains = (10.0 ** (-(normal(16) ** 2))).astype("float32")[:, None, None, None]
    return build(
        """(float[N, 4, 8, 8] x) => (float[N, 16, 6, 6] y) {
            first = Conv(x, w1)
            act = Relu(first)
            y = Conv<group = 16>(act, w2)
        }""",
        w1=weight(16, 4, 1, 1) * gains,
        w2=weight(16, 1, 3, 3) / gains,
    )
