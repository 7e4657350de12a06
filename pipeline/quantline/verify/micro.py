"""What TFLite Micro makes of a .tflite file."""

import re
from importlib.util import find_spec
from pathlib import Path

from quantline.errors import RuntimeRefusal
from quantline.metrics.signal import Energy
from quantline.runtime.compilers.litert import describe_port
from quantline.runtime.compilers.manifest import MicroCheck
from quantline.runtime.litert import TfliteSession
from quantline.signature import Feed

_MOST_ARENA = 2**30  # only the pages that are used are ever touched
_MOST_MICRO_MACS = 3e9  # its plain C kernels take seconds for these


def check_micro(path: Path, feed: Feed, expected: Feed) -> MicroCheck:
    """Load the file in TFLite Micro. Unless it is heavy, also compare it with LiteRT's results."""
    if not find_spec("tflite_micro"):
        return MicroCheck(reason="the package tflite-micro is not installed")
    try:
        session = TfliteSession(path, micro_arena=_MOST_ARENA)
        found = re.search(r"Arena allocation total (\d+)", session.printed())
        arena = int(found[1]) if found else None
        if sum(operator.macs for operator in session.subgraph.operators) > _MOST_MICRO_MACS:
            return MicroCheck(arena_bytes=arena, reason="it loads, and is too heavy to run there")
        actual = session.run(feed)
    except RuntimeRefusal as error:
        return MicroCheck(reason=str(error))
    ports = [describe_port(session.subgraph, port) for port in session.subgraph.outputs]
    energies = (Energy.between(p.real(expected[p.name]), p.real(actual[p.name])) for p in ports)
    sqnr_db = round(min(energy.sqnr_db for energy in energies), 1)
    return MicroCheck(ran=True, arena_bytes=arena, sqnr_db=sqnr_db)
