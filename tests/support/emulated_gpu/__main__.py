"""The process of `run_emulated`, in which the driver is the stand-in."""

import sys
from pathlib import Path

import numpy as np
import tvm

import quantline
from emulated_gpu import emulated_module

folder, scratch = map(Path, sys.argv[1:])
tvm.register_global_func(
    "tvm_callback_cuda_compile", lambda source: emulated_module(source, scratch), override=True
)
outputs = quantline.load(folder).run(dict(np.load(scratch / "inputs.npz")))
np.savez(scratch / "outputs.npz", *outputs)
