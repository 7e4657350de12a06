"""A tiny tokenizer, models that take text or sound, and data for them."""

import wave

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from graphs import build, normal, weight

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "the", "a", "cat", "dog", "sat", "ran", "café", ","]


def tokenizer():
    made = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return made


def sentences(count, seed=0):
    """Distinct, and of 5 to 11 words."""
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[4:11], 5 + n % 7)) for n in range(count)]


def encoder(shape="N, L", positions=24):
    """BERT's embeddings, averaged under the mask, then three classes."""
    return build(
        f"""(int64[{shape}] input_ids, int64[{shape}] attention_mask,
             int64[{shape}] token_type_ids) => (float[N, 3] logits) {{
            word = Gather(words, input_ids)
            segment = Gather(segments, token_type_ids)
            length = Shape<start = 1>(input_ids)
            steps = Slice(all_steps, zero, length)
            position = Gather(table, steps)
            both = Add(word, segment)
            embedded = Add(both, position)
            hidden = MatMul(embedded, w1)
            mask = Cast<to = 1>(attention_mask)
            column = Unsqueeze(mask, two)
            kept = Mul(hidden, column)
            pooled = ReduceMean<axes = [1], keepdims = 0>(kept)
            logits = MatMul(pooled, w2)
        }}""",
        words=normal(len(WORDS), 32),
        segments=normal(2, 32),
        table=normal(positions, 32),
        all_steps=np.arange(positions),
        zero=[0],
        two=[2],
        w1=weight(32, 32),
        w2=weight(32, 3),
    )


def listener(shape="N, 1, T"):
    return build(
        f"""(float[{shape}] audio) => (float[N, 2] y) {{
            bands = Conv<strides = [8]>(audio, w1)
            act = Relu(bands)
            pooled = ReduceMean<axes = [2], keepdims = 0>(act)
            y = MatMul(pooled, w2)
        }}""",
        w1=weight(16, 1, 16),
        w2=weight(16, 2),
    )


def write_wav(path, frames=800, rate=8000, channels=1, seed=0):
    """Write 16-bit noise with the standard library, and return it as [frames, channels]."""
    values = np.random.default_rng(seed).integers(-9000, 9000, (frames, channels)).astype("<i2")
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as stream:
        stream.setparams((channels, 2, rate, frames, "NONE", ""))
        stream.writeframes(values.tobytes())
    return values
