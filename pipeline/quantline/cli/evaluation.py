"""The commands that run a config's models on the user's data."""

from pathlib import Path
from typing import Annotated

import typer

from quantline.cli.configs import ConfigFile, Overrides
from quantline.cli.shell import app
from quantline.files import shown
from quantline.report.console import fail, literal, print_labelled, terminal

FloatOnly = Annotated[bool, typer.Option("--float", help="Run the float model alone.")]
_SHOWN_WITH_DUMP = 3


@app.command()
def infer(
    config: ConfigFile,
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Images, tensor files, folders or zips. For several inputs, one each or .npz.",
        ),
    ],
    overrides: Overrides = None,
    float_only: FloatOnly = False,
    dump: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save the outputs in DIR/float and DIR/quantized."),
    ] = None,
) -> None:
    """Run samples through the float and the quantized model of CONFIG."""
    with terminal() as progress:
        from quantline.api.evaluation import infer_files, next_token_speller
        from quantline.report.evaluation import print_table
        from quantline.report.inference import views
        from quantline.report.output_dump import MODELS

        console, count = progress.console, 0
        models = MODELS[:1] if float_only else MODELS
        spell = next_token_speller(config, overrides or ())
        results = infer_files(config, overrides or (), files, float_only, dump, progress)
        for count, (item, by_model) in enumerate(results, 1):
            if dump and count > _SHOWN_WITH_DUMP:
                continue
            console.print(literal(f"\n{item.name}", "bold"), end="", soft_wrap=True)
            for view in views(by_model, spell):
                print_table(console, (view.title, *map(str.title, models)), view.rows, align=False)
    if dump:
        folders = " and ".join(shown(dump / model) for model in models)
        console.print()
        print_labelled(console, "Outputs", "default", [f"{count} sample(s) in {folders}"])


@app.command()
def evaluate(
    config: ConfigFile, overrides: Overrides = None, float_only: FloatOnly = False
) -> None:
    """Score the float and the quantized model on the data_dir of CONFIG."""
    with terminal() as progress:
        from quantline.api.evaluation import evaluate_config
        from quantline.report.evaluation import print_evaluation
        from quantline.report.terminal import print_task

        result = evaluate_config(config, overrides or (), float_only, progress)
    console = progress.console
    print_task(console, result.evaluation.task, result.evaluation)
    print_evaluation(console, result.evaluation, float_only)
    console.print()
    print_labelled(console, "Warning", "yellow", result.warnings)
    print_labelled(console, "Evaluation", "default", [shown(result.path)])
    if result.missed_limits:
        fail(console, "Limit missed", result.missed_limits)


@app.command()
def explore(config: ConfigFile, overrides: Overrides = None) -> None:
    """Show plans for CONFIG from the fastest to the most accurate, and save each."""
    with terminal() as progress:
        from quantline.api.exploration import explore_config
        from quantline.report.tradeoff import print_tradeoff

        result = explore_config(config, overrides or (), progress)
    print_tradeoff(progress.console, result.tradeoff)
    print_labelled(progress.console, "Warning", "yellow", result.warnings)
    print_labelled(progress.console, "Trade-off", "default", [shown(result.page)])
