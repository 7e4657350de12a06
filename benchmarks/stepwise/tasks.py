"""How each kind of model is run over a sample, on its own state, and what is scored."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from benchmarks.cache import Feed, ModelFolder
from benchmarks.stepwise import gpt2, keywords, speech
from benchmarks.stepwise.merging import SWITCH
from benchmarks.stepwise.session import Session

Measures = dict[str, np.ndarray]  # each has one value per decision


class Task(ABC):
    decision: str

    @abstractmethod
    def samples(self, folder: ModelFolder) -> list[Any]: ...

    @abstractmethod
    def run(self, model: Session, sample: Any) -> np.ndarray:
        """A row of scores for each decision."""

    @abstractmethod
    def timed_feeds(self, samples: list[Any]) -> dict[str, Feed]:
        """By the name of the step."""

    def measure(self, reference: np.ndarray, output: np.ndarray, sample: Any) -> Measures:
        return {
            "signal": np.square(reference, dtype=float).sum(axis=1),
            "noise": np.square(output - reference, dtype=float).sum(axis=1),
            "kept": reference.argmax(axis=1) == output.argmax(axis=1),
        }

    def cells(self, measures: Measures) -> dict[str, str]:
        signal, noise = measures["signal"].sum(), measures["noise"].sum()
        return {"SQNR dB": f"{10 * np.log10(signal / noise):.1f}" if noise else ""}


class VoiceDetection(Task):
    decision = "whether a frame holds speech"
    THRESHOLD = 0.5

    def samples(self, folder: ModelFolder) -> list[np.ndarray]:
        return list(map(speech.read_frames, sorted(folder.evaluation.root.glob("*.wav"))))

    def run(self, model: Session, sample: np.ndarray) -> np.ndarray:
        feed, probabilities = self._first_feed(sample), []
        for frame in sample:
            outputs = model.step(feed | {"input": frame})
            feed["state"] = outputs["stateN"]
            probabilities.append(outputs["output"])
        return np.concatenate(probabilities)

    def timed_feeds(self, samples: list[np.ndarray]) -> dict[str, Feed]:
        return {"Step": self._first_feed(samples[0])}

    def measure(self, reference: np.ndarray, output: np.ndarray, sample: Any) -> Measures:
        kept = (reference[:, 0] > self.THRESHOLD) == (output[:, 0] > self.THRESHOLD)
        return super().measure(reference, output, sample) | {"kept": kept}

    def cells(self, measures: Measures) -> dict[str, str]:
        flipped = ~measures["kept"]
        return {"Flipped": f"{flipped.mean():.2%}"} | super().cells(measures)

    def _first_feed(self, frames: np.ndarray) -> Feed:
        state = np.zeros((2, 1, 128), np.float32)
        return {"input": frames[0], "state": state, "sr": np.array(speech.RATE, np.int64)}


class Classification(Task):
    decision = "a sequence's class"

    def samples(self, folder: ModelFolder) -> list[tuple[Feed, int]]:
        return [
            ({keywords.INPUT: np.load(folder.evaluation.root / f"{index:03d}.npy")}, label)
            for index, label in enumerate(folder.labels() or [])
        ]

    def run(self, model: Session, sample: tuple[Feed, int]) -> np.ndarray:
        return model.step(sample[0])["logits"]

    def timed_feeds(self, samples: list[tuple[Feed, int]]) -> dict[str, Feed]:
        return {"Sequence": samples[0][0]}

    def measure(self, reference: np.ndarray, output: np.ndarray, sample: Any) -> Measures:
        right = output.argmax(axis=1) == sample[1]
        return super().measure(reference, output, sample) | {"right": right}

    def cells(self, measures: Measures) -> dict[str, str]:
        kept, right = measures["kept"].mean(), measures["right"].mean()
        return {"Kept": f"{kept:.1%}", "Top-1": f"{right:.1%}"} | super().cells(measures)


class Decoding(Task):
    DECODED, TIMED_PROMPT = 16, 64
    decision = (
        f"the next token. The last {DECODED} of a passage are decoded one by one, after a prefill "
        f"of the others; Decoded is the perplexity of those alone. Both steps are timed with a "
        f"prompt of {TIMED_PROMPT} tokens"
    )

    def samples(self, folder: ModelFolder) -> list[np.ndarray]:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(folder.root / gpt2.TOKENIZER))
        passages = (folder.root / gpt2.EVALUATION).read_text(encoding="utf-8").splitlines()
        return [np.array(tokenizer.encode(passage).ids, np.int64) for passage in passages]

    def run(self, model: Session, sample: np.ndarray) -> np.ndarray:
        read = sample[:-1]  # the last token is only predicted
        cache, past, logits = gpt2.blank_cache(0), 0, []
        for tokens in np.split(read, range(len(read) - self.DECODED, len(read))):
            outputs = model.step(self._feed(tokens, past) | cache)
            cache = {target: outputs[source] for source, target in gpt2.CACHE.items()}
            past += len(tokens)
            logits.append(outputs["logits"][0])
        return np.concatenate(logits)

    def timed_feeds(self, samples: list[np.ndarray]) -> dict[str, Feed]:
        prompt = np.resize(np.concatenate(samples), self.TIMED_PROMPT)
        return {
            "Prefill": self._feed(prompt, 0) | gpt2.blank_cache(0),
            "Decode": self._feed(prompt[:1], len(prompt)) | gpt2.blank_cache(len(prompt)),
        }

    def measure(self, reference: np.ndarray, output: np.ndarray, sample: Any) -> Measures:
        expected, given = _log_softmax(reference), _log_softmax(output)
        loss = -given[np.arange(len(given)), sample[1:]]
        return super().measure(reference, output, sample) | {
            "loss": loss,
            "float loss": -expected[np.arange(len(given)), sample[1:]],
            "decoded loss": loss[-self.DECODED :],
            "divergence": (np.exp(expected) * (expected - given)).sum(axis=1),
        }

    def cells(self, measures: Measures) -> dict[str, str]:
        mean = {name: values.mean(dtype=float) for name, values in measures.items()}
        return {
            "Perplexity": f"{np.exp(mean['loss']):.2f}",
            "Rise": f"{np.expm1(mean['loss'] - mean['float loss']):+.2%}",
            "Decoded": f"{np.exp(mean['decoded loss']):.2f}",
            "Same token": f"{mean['kept']:.1%}",
            "KL": f"{mean['divergence']:.4f}",
        } | super().cells(measures)

    def _feed(self, tokens: np.ndarray, past: int) -> Feed:
        return gpt2.token_feed(tokens, past) | {SWITCH: np.array([past > 0])}


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
