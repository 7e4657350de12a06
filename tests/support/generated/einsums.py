"""Einsum, with a weight or between activations."""

from math import prod

from generated.draft import Draft, Tensor, require


def einsum_layer(d: Draft, x: Tensor) -> str:
    axes = [axis for axis in x.fixed_axes if axis]
    require(d.opset >= 12 and axes)
    term = "abcdefgh"[: x.rank]
    summed = "".join(term[a] for a in d.pick(axes[-1:], axes[-1:], axes[-2:], axes[:1]))
    batch = "".join(term[a] for a in axes if term[a] not in summed and d.chance(0.15))
    new = d.pick("x", "x", "xy")
    sizes = dict(zip(term, x.shape, strict=True)) | {"x": d.pick(4, 16), "y": d.pick(2, 3)}
    own = batch + d.pick(summed + new, new + summed)
    kept = "".join(a for a in term if a not in summed)
    result = d.pick(kept + new, kept + new, kept[:1] + new + kept[1:])
    scale = prod(sizes[a] for a in summed) ** -0.5 / x.rms
    operands = [x.name, d.weight(*(sizes[a] for a in own), scale=scale)]
    side = d.pick(1, 1, -1)
    equation = d.pick(",", ", ").join([term, own][::side])
    if batch or result != kept + new or d.chance(0.7):
        equation += f"->{result}"
    if not batch and result == kept + new and term.startswith(kept) and d.chance(0.5):
        equation = equation.replace(kept, "...")
    y = d.op("Einsum", *operands[::side], equation=equation)
    if d.chance(0.5):
        return y
    tail = result[result.index("x") :]
    return d.op("Add", y, d.weight(*(sizes[a] if a in new else 1 for a in tail), scale=0.3))


def einsum_attention(d: Draft, x: Tensor) -> str:
    require(d.opset >= 12 and x.rank == 3 and 2 not in x.dynamic)
    depth = x.shape[2]
    weights = [d.weight(depth, 2, 8, scale=depth**-0.5 / x.rms) for _ in range(3)]
    query, key, value = (d.op("Einsum", x.name, w, equation="bsd,dhk->bshk") for w in weights)
    scores = d.op("Div", d.op("Einsum", query, key, equation="bshk,bthk->bhst"), d.constant(3))
    mixed = d.op("Einsum", d.op("Softmax", scores, axis=3), value, equation="bhst,bthk->bshk")
    return d.op("Einsum", mixed, d.weight(2, 8, depth, scale=0.25), equation="bshk,hkd->bsd")


def einsum_without_product(d: Draft, x: Tensor) -> str:
    require(d.opset >= 12)
    equation = d.pick("...ij->...ji", "...ij->...i", "...i,...i->...i", "...i,...j->...ij")
    return d.op("Einsum", *[x.name] * (1 + equation.count(",")), equation=equation)


EINSUMS = (*[einsum_layer] * 4, einsum_attention, einsum_without_product)
