"""A .tflite file as C source, for a microcontroller with no file system."""

_BYTES_IN_A_LINE = 16


def header_text(name: str) -> str:
    return f"""#pragma once

#ifdef __cplusplus
extern "C" {{
#endif

extern const unsigned char {name}[];
extern const unsigned int {name}_length;

#ifdef __cplusplus
}}
#endif
"""


def source_text(name: str, header: str, content: bytes) -> str:
    """Define the array. The interpreter reads weights in place, so it is aligned as they are."""
    lines = (
        "  0x" + content[start : start + _BYTES_IN_A_LINE].hex(",").replace(",", ",0x") + ",\n"
        for start in range(0, len(content), _BYTES_IN_A_LINE)
    )
    return (
        f'#include "{header}"\n\n'
        f"const unsigned int {name}_length = {len(content)};\n"
        f"__attribute__((aligned(16))) const unsigned char {name}[] = {{\n{''.join(lines)}}};\n"
    )
