"""A tiny text decoder with a cache, in the two forms that optimum exports."""

import numpy as np
import onnx
from tokenizers import Tokenizer, models, pre_tokenizers

from graphs import build, normal

WORDS, WIDTH = 128, 96  # a smaller weight is not worth sharing between branches
_PAST, _PRESENT = (
    [f"{start}.0.{part}" for part in ("key", "value")] for start in ("past_key_values", "present")
)
_OUTPUTS = f"""(float[batch, tokens, {WORDS}] logits,
    float[batch, 1, total, {WIDTH}] keys, float[batch, 1, total, {WIDTH}] values)"""
_INPUTS = f"""int64[batch, tokens] input_ids,
    float[batch, 1, past, {WIDTH}] old_keys, float[batch, 1, past, {WIDTH}] old_values,
    int64[batch, total] attention_mask, int64[batch, tokens] position_ids"""


def _block(has_past):
    """A token sees the places of the mask up to its own position."""
    join = "Concat<axis = 2>(old_{0}, new_{0})" if has_past else "Identity(new_{0})"
    return f"""
        words = Gather(table, input_ids)
        places = Gather(position_table, position_ids)
        summed = Add(words, places)
        x = Unsqueeze(summed, second)
        queries = MatMul(x, wq)
        new_keys = MatMul(x, wk)
        new_values = MatMul(x, wv)
        keys = {join.format("keys")}
        values = {join.format("values")}
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)
        scores = MatMul(queries, turned)
        counts = CumSum(attention_mask, one)
        seen = Unsqueeze(counts, middle)
        own = Unsqueeze(position_ids, outer)
        limit = Add(own, one)
        is_later = Greater(seen, limit)
        masked = Where(is_later, never, scores)
        shares = Softmax(masked)
        mixed = MatMul(shares, values)
        added = MatMul(mixed, wo)
        both = Add(x, added)
        flat = Squeeze(both, second)
        hidden = Sum(flat, loud)
        logits = MatMul(hidden, head)
    """


def decoder(is_merged=False, loudness=0):
    """`loudness` is added to a few channels of the last hidden state, as in GPT-2."""
    table = normal(WORDS, WIDTH, scale=0.2)
    constants = {
        f"w{name}": normal(WIDTH, WIDTH, seed=seed, scale=0.1) for seed, name in enumerate("qkvo")
    }
    constants |= {"table": table, "head": table.T, "position_table": normal(32, WIDTH, scale=0.2)}
    constants |= {"one": np.int64(1), "second": [1], "middle": [1, 2], "outer": [1, 3]}
    constants["loud"] = np.float32(loudness) * (np.arange(WIDTH) < 3).astype(np.float32)
    inputs, nodes = _INPUTS, _block(True)
    if is_merged:
        inputs += ", bool[1] use_cache_branch"
        nodes = f"""logits, keys, values = If(use_cache_branch) <
            then_branch = later () => {_OUTPUTS} {{ {_block(True)} }},
            else_branch = first () => {_OUTPUTS} {{ {_block(False)} }}>"""
    text = f"({inputs}) => {_OUTPUTS} {{ {nodes} }}"
    model = build(text, never=-1e4, **constants)
    names = dict(zip(["old_keys", "old_values", "keys", "values"], _PAST + _PRESENT, strict=True))
    _rename(model.graph, names)
    return model


def _rename(graph, names):
    """The text form has no dots in its names."""
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.name = node.name or node.output[0]
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for item in node.attribute:
            if item.type == onnx.AttributeProto.GRAPH:
                _rename(item.g, names)


def write_texts(folder, count=8, tokens=14):
    """Write `tokenizer.json` and `text.txt`, and return the ids of each line."""
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = np.random.default_rng(0).integers(0, WORDS, (count, tokens))
    (folder / "text.txt").write_text("".join(" ".join(f"w{n}" for n in row) + "\n" for row in ids))
    return ids


def decode(session, ids, prompt):
    """Return the logits of each token. The first `prompt` go in at once, and the others singly."""
    cache, start, logits = [np.zeros((1, 1, 0, WIDTH), np.float32)] * 2, 0, []
    for end in range(prompt, len(ids) + 1):
        feed = dict(zip(_PAST, cache, strict=True)) | {
            "input_ids": ids[None, start:end],
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end)[None],
            "use_cache_branch": np.array([start > 0]),
        }
        taken = {value.name: feed[value.name] for value in session.get_inputs()}
        scores, *cache = session.run(["logits", *_PRESENT], taken)
        logits.append(scores[0])
        start = end
    return np.concatenate(logits).astype(float)
