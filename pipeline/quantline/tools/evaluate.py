"""Compare two folders of images or arrays."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quantline.progress import Progress
from quantline.report.console import terminal
from quantline.tools._command import run_command, two_paths

if TYPE_CHECKING:
    from quantline.metrics.similarity.folders import Comparison


def evaluate(folder1: str | Path, folder2: str | Path) -> "Comparison":
    """Score each file of `folder2` against the baseline of the same name in `folder1`."""
    from quantline.metrics.similarity.folders import compare_folders

    return compare_folders(Path(folder1), Path(folder2), Progress())


def command(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FOLDER1 FOLDER2]", help="In place of the two options."),
    ] = None,
    folder1: Annotated[Path | None, typer.Option(metavar="DIR", help="The baseline.")] = None,
    folder2: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The quantized model's results.")
    ] = None,
    wants_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compare two folders of JPG, PNG or NPY files: cosine, L2, PSNR, SSIM and VMAF."""
    with terminal() as progress:
        from quantline.metrics.similarity.folders import compare_folders
        from quantline.report.similarity import as_json, print_comparison

        paths = two_paths(folders, folder1, folder2)
        if not wants_json:
            progress.stage_started("compare")
        comparison = compare_folders(*paths, Progress() if wants_json else progress)
    if wants_json:
        print(as_json(comparison))
    else:
        print_comparison(progress.console, comparison)


if __name__ == "__main__":
    run_command(command)
