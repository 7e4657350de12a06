"""Says in a few words what sets one plan apart from the others for the same model."""

from collections import Counter
from collections.abc import Collection, Mapping

from quantline.quantize.plan import Choices, NodePlan


def describe_choices(
    choices: Choices, nodes: Mapping[str, NodePlan], layers: Collection[str]
) -> str:
    chosen = Counter(nodes[name].precision for name in layers if name in choices.nodes)
    counts = {
        "float for {} layer(s)": chosen["int8_weights"] + chosen["float32"],
        "float32 weights for {}": chosen["float32"],
        "float for {} other node(s)": len(choices.nodes.keys() - layers),
        "int4 weights for {} layer(s)": sum(bits == 4 for bits in choices.weight_bits.values()),
        "16 bits for {} tensor(s)": len(choices.widened),
        "per-token ranges for {} layer(s)": len(choices.per_row),
        "{} integer attention product(s)": len(choices.integer_scores),
        "{} equalized tensor(s)": len(choices.equalized),
    }
    parts = [text.format(count) for text, count in counts.items() if count]
    return ", ".join(parts) or "8-bit integers wherever they can be"
