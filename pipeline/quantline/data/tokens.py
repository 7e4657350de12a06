"""From sentences to a text model's inputs: tokenizing, truncating and padding."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from quantline.data.extras import import_extra
from quantline.data.sentences import Sentence
from quantline.data.steps import Decoding, State, Stepping
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array, InputSpec, shape_text
from quantline.text import read_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Role = Literal["ids", "mask", "types", "positions"]

# Tried in order, since the names of the others end in "ids" too.
_NAMES: dict[Role, str] = {
    "mask": r"mask",
    "types": r"type_?id|token_?type|segment",
    "positions": r"position|pos_?ids",
    "ids": r"(input|word|token)_?ids?|^(ids|tokens|text)\b",
}
_TOKENIZER_REMEDY = (
    "Set tokenizer to the model's tokenizer.json, which `save_pretrained` of a fast tokenizer "
    "writes."
)
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
_USUAL_LIMIT = 512  # if neither the model nor the tokenizer has one
_DECODER_LIMIT = 128  # each token has a score for every word, which takes megabytes
_TYPICAL_PERCENTILE, _LENGTH_STEP = 90, 8


def token_roles(inputs: Sequence[InputSpec]) -> list[Role]:
    """Say what each input takes from a tokenizer, or refuse the model."""
    roles: list[Role] = []
    for spec in inputs:
        role = _role(spec, len(inputs))
        has_type = role == "mask" or spec.dtype.kind in "iu"
        if not (role and has_type and len(_shape(spec)) in (1, 2)) or role in roles:
            raise QuantlineError(
                f"A tokenizer cannot feed the input {spec.name!r} ({spec.dtype}, "
                f"{shape_text(_shape(spec))}). It gives one each of input_ids, attention_mask, "
                "token_type_ids and position_ids, as integers of [batch, length]. Rename the "
                "input if it is one of these; otherwise give the samples as .npz files."
            )
        roles.append(role)
    if "ids" not in roles:
        raise QuantlineError(
            f"None of the inputs takes token ids: {'; '.join(spec.name for spec in inputs)}. "
            "Name that one input_ids, or give the samples as .npz files."
        )
    return roles


def takes_ids(spec: InputSpec, inputs: int) -> bool:
    """Tell whether it takes the tokens' ids, in a model with so many inputs."""
    return _role(spec, inputs) == "ids" and spec.dtype.kind in "iu"


def _role(spec: InputSpec, inputs: int) -> Role | None:
    named = (role for role, names in _NAMES.items() if re.search(names, spec.name.lower()))
    return "ids" if inputs == 1 else next(named, None)


def is_cache_flag(spec: InputSpec) -> bool:
    """Tell whether the input makes a merged decoder take its cache."""
    return spec.dtype.kind == "b" and "use_cache" in spec.name


def decoding(
    inputs: Sequence[InputSpec], states: tuple[State, ...], flag: InputSpec | None
) -> Decoding:
    """Say how a text is cut into steps for a model with these inputs and this state."""
    by_role = dict(zip(token_roles(inputs), inputs, strict=True))
    ids, mask = by_role["ids"], by_role.get("mask")
    if (1, *_shape(ids))[-2] not in (1, None):
        raise QuantlineError(
            f"{ids.name!r} is {shape_text(_shape(ids))}, and a text is one sequence. Export the "
            "model with a batch of 1, or with a dynamic one."
        )
    grows, width = any(0 in state.shape for state in states), _shape(ids)[-1]
    if mask and _shape(mask)[-1] not in (None, None if grows else width):
        raise QuantlineError(
            f"{mask.name!r} has a fixed length, so it is not known which places of the cache it "
            "covers. Export the model with dynamic lengths, or give the samples as .npz files."
        )
    cache_flag = (flag.name, len(flag.shape or ())) if flag else None
    return Decoding(states, mask.name if mask and grows else None, cache_flag, width)


@dataclass(frozen=True)
class _Tokens:
    """Each sentence's ids and type ids, as two rows, and how they are padded."""

    by_place: Mapping[Path, Array]
    length: int  # shorter sentences are padded to it
    padding: tuple[int, int]  # the id and the type id
    pads_left: bool

    def row(self, place: Path, role: Role) -> Array:
        tokens = self.by_place[place]
        count = tokens.shape[1]
        missing = max(self.length - count, 0)
        before, after = (missing, 0) if self.pads_left else (0, missing)
        if role == "positions":
            return np.pad(np.arange(count + after), (before, 0))
        if role == "mask":
            return np.pad(np.ones(count, np.int64), (before, after))
        index = int(role == "types")
        return np.pad(tokens[index], (before, after), constant_values=self.padding[index])


@dataclass(frozen=True)
class TokenReader:
    """A reader that makes one input's samples from the places of sentences."""

    spec: InputSpec
    role: Role
    batch_size: int
    tokens: _Tokens

    def read(self, paths: Sequence[Path]) -> Array:
        rows = np.stack([self.tokens.row(place, self.role) for place in paths])
        size = self.spec.table_rows
        if size and rows.max() >= size:
            raise QuantlineError(
                f"{shown(paths[int(rows.max(axis=1).argmax())])} gives {self.spec.name!r} the "
                f"value {rows.max()}, but the model's table has {size} rows. Set tokenizer to the "
                "tokenizer.json that came with this model."
            )
        return np.asarray(rows if len(_shape(self.spec)) == 2 else rows[0], self.spec.dtype)


def token_readers(
    inputs: Sequence[InputSpec],
    sentences: Mapping[Path, Sentence],
    path: Path,
    one_length: bool,
    stepping: Stepping,
) -> tuple[list[TokenReader], list[str]]:
    """Tokenize with the tokenizer at `path`. Return a reader for each input, and any notes."""
    roles, (tokenizer, notes) = token_roles(inputs), _load(path)
    decodes = isinstance(stepping, Decoding)
    fixed = None if decodes else _common_size([_shape(spec)[-1] for spec in inputs], "length")
    batch = _common_size([(1, *_shape(spec))[-2] for spec in inputs], "batch") or 1
    padding, truncation = tokenizer.padding or {}, tokenizer.truncation or {}
    limit, reason = _limit(
        dict(zip(roles, inputs, strict=True)), fixed, truncation.get("max_length")
    )
    if decodes and limit > _DECODER_LIMIT:
        limit, reason = _DECODER_LIMIT, "which is the most for a decoder"
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit, direction=truncation.get("direction", "right"))

    encoded = {place: _encode(tokenizer, sentence, limit) for place, sentence in sentences.items()}
    counts = [tokens.shape[1] for tokens, _ in encoded.values()]
    length = fixed or _padded_length(counts, limit, "mask" in roles, one_length or batch > 1)
    if isinstance(stepping, Decoding):
        length = stepping.width or 0
    known = (tokenizer.token_to_id(token) for token in _PAD_TOKENS)
    pad_id = padding.get("pad_id", next((id_ for id_ in known if id_ is not None), 0))
    tokens = _Tokens(
        {place: tokens for place, (tokens, _) in encoded.items()},
        length,
        (pad_id, padding.get("pad_type_id", 0)),
        pads_left=padding.get("direction") == "left",
    )
    if cut := [place for place, (_, is_cut) in encoded.items() if is_cut]:
        notes.append(
            f"{len(cut)} of {len(counts)} sentences are cut to {limit} tokens, {reason}, "
            f"first {shown(cut[0])}." + " To use all of a long text, break it into lines." * decodes
        )
    readers = [TokenReader(s, role, batch, tokens) for s, role in zip(inputs, roles, strict=True)]
    return readers, notes


def token_speller(path: Path) -> Callable[[int], str]:
    """Return what gives a token's text, in quotes."""
    tokenizer = _load(path)[0]
    return lambda token: repr(tokenizer.decode([token], False)) if token >= 0 else "NaN"


def _shape(spec: InputSpec) -> tuple[int | None, ...]:
    return (None, None) if spec.shape is None else spec.shape


def _common_size(sizes: Sequence[int | None], axis: str) -> int | None:
    fixed = sorted(set(filter(None, sizes)))
    if len(fixed) > 1:
        raise QuantlineError(
            f"A tokenizer gives all inputs one {axis}, but they take {fixed[0]} and {fixed[1]}. "
            "Give them one input_shape, or give the samples as .npz files."
        )
    return fixed[0] if fixed else None


def _load(path: Path) -> tuple["Tokenizer", list[str]]:
    package = import_extra("tokenizers", "text")
    text = read_text(path, _TOKENIZER_REMEDY)
    try:
        return package.Tokenizer.from_str(text.content), text.notes
    except Exception as error:  # the package raises no narrower type
        raise QuantlineError(
            f"Cannot read the tokenizer {shown(path)}: {error}. {_TOKENIZER_REMEDY}"
        ) from error


def _limit(inputs: Mapping[Role, InputSpec], fixed: int | None, own: int | None) -> tuple[int, str]:
    """Return the most tokens that a sentence may have, and where that number comes from."""
    table = inputs["positions"].table_rows if "positions" in inputs else inputs["ids"].positions
    if fixed and table and fixed > table:
        raise QuantlineError(
            f"The inputs are {fixed} tokens long, but the model has only {table} positions. "
            "Shorten input_shape."
        )
    if fixed:
        return fixed, "the length of the inputs"
    if table and table <= (own or table):
        return table, "all that the model has positions for"
    if own:
        return own, "the tokenizer's own limit"
    return _USUAL_LIMIT, "as input_shape sets no length"


def _encode(tokenizer: "Tokenizer", sentence: Sentence, limit: int) -> tuple[Array, bool]:
    """Return the ids and the type ids, and whether the sentence was truncated."""
    first, *others = sentence.parts
    try:
        encoding = tokenizer.encode(first, pair=others[0] if others else None)
    except Exception as error:  # the package raises no narrower type
        raise QuantlineError(
            f"The tokenizer fails on {shown(sentence.place)}: {error}. Correct or remove the line."
        ) from error
    if not 0 < len(encoding.ids) <= limit:
        remedy = "Lengthen input_shape." if encoding.ids else "Remove the line."
        raise QuantlineError(
            f"{shown(sentence.place)} gives {len(encoding.ids)} tokens, and the model takes 1 to "
            f"{limit}. {remedy}"
        )
    return np.array([encoding.ids, encoding.type_ids], np.int64), bool(encoding.overflowing)


def _padded_length(counts: Sequence[int], limit: int, has_mask: bool, one_length: bool) -> int:
    """Choose a length for a dynamic axis: a little over most sentences, as in a batch."""
    if not has_mask:  # the model would read the padding as words
        return max(counts) if one_length else 0
    covered = max(counts) if one_length else int(np.percentile(counts, _TYPICAL_PERCENTILE))
    return min((covered // _LENGTH_STEP + 1) * _LENGTH_STEP, limit)
