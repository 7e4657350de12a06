"""The process in which a .tflite file runs, since a bad file can abort its interpreter.

It is started as a script, and imports nothing of Quantline. It answers each pickled request on
its standard input with a pickled (error, result).
"""

import os
import pickle
import time
from importlib import import_module
from typing import Any


class LiteRt:
    def __init__(self, path: str, uses_xnnpack: bool, threads: int) -> None:
        module = import_module("ai_edge_litert.interpreter")
        kinds = module.OpResolverType
        kernels = kinds.AUTO if uses_xnnpack else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._interpreter = module.Interpreter(
            path, num_threads=threads, experimental_op_resolver_type=kernels
        )
        self._interpreter.allocate_tensors()

    def run(self, arrays: list[Any]) -> list[Any]:
        interpreter = self._interpreter
        for port, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


class Micro:
    def __init__(self, path: str, arena_bytes: int, output_count: int) -> None:
        runtime = import_module("tflite_micro.python.tflite_micro.runtime")
        self._interpreter = runtime.Interpreter.from_file(path, arena_size=arena_bytes)
        self._interpreter.print_allocations()
        self._output_count = output_count

    def run(self, arrays: list[Any]) -> list[Any]:
        for position, array in enumerate(arrays):
            self._interpreter.set_input(array, position)
        self._interpreter.invoke()
        return [self._interpreter.get_output(n).copy() for n in range(self._output_count)]


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the interpreters print, and that must not mix with the answers
    model: Any = None
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        request, error, result = pickle.load(requests), None, None
        try:
            if model is None:
                model = {"litert": LiteRt, "micro": Micro}[request[0]](*request[1:])
            else:
                start = time.process_time()
                result = (
                    model.run([array.copy(order="C") for array in request]),
                    time.process_time() - start,
                )
        except Exception as failure:  # the interpreters' exceptions share no narrower base
            error = str(failure) or type(failure).__name__
        pickle.dump((error, result), answers)
        answers.flush()


if __name__ == "__main__":
    serve()
