"""The commands. Each imports its dependencies when it runs, so that --help and input errors need no torch."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.console import Console

from shaketable.errors import InputError
from shaketable.harness.execution.startup import pause_garbage_collection, start_fork_server

if TYPE_CHECKING:
    from shaketable.harness.audit import Audit

app = typer.Typer(
    help="Can a vibration-based monitoring model be fooled into hiding damage or raising false alarms?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

OutputOption = Annotated[Path, typer.Option(help="The output directory.")]
ReportArgument = Annotated[Path, typer.Argument(help="A report directory.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace another audit's report.")]

MAX_DIFFERENCE_COUNT = 40
"""The number of differences that ``verify`` prints."""


class Exit(IntEnum):
    PASSED, FAILED, ERROR, INCONCLUSIVE = range(4)


@app.command("run")
def run_audit(
    audit_file: Annotated[Path, typer.Argument(help="A TOML file.")],
    out: OutputOption = Path("report"),
    workers: Annotated[int | None, typer.Option(help="The number of worker processes.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="The address of a Dask scheduler to use instead.")] = None,
    device: Annotated[str | None, typer.Option(help="Where to train and attack, such as cuda.")] = None,
    store: Annotated[Path | None, typer.Option(help="The cache directory. By default, inside --out.")] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Run an audit. Exits 0 if every requirement passes, 1 if one fails, 2 on an error, 3 if one is inconclusive."""
    options = {"workers": workers, "scheduler": scheduler, "device": device, "store": store, "overwrite": overwrite}
    _exit_with_verdict(_run_and_print(audit_file, out, **options))


@app.command("harden")
def harden_model(
    audit_file: Annotated[Path, typer.Argument(help="A TOML file.")],
    out: OutputOption = Path("hardened"),
    model: Annotated[str | None, typer.Option(help="The model to harden, if requirements cover several.")] = None,
    device: Annotated[str | None, typer.Option(help="Where to train and attack, such as cuda.")] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Select a defence for a model that misses its requirements, audit it and export it. Exits as `run` does."""
    with _handle_errors():
        from shaketable.harness.config.audit_file import AuditFile

        file = AuditFile.from_path(audit_file)
        with pause_garbage_collection():
            from shaketable.harness.hardening.procedure import harden
            from shaketable.reports.hardening import print_comparison

        results = harden(file, out, model=model, device=device, overwrite=overwrite)
        print_comparison(results, Console())
    typer.echo(f"\nThe report is in {out / 'report.html'}")
    _exit_with_verdict(results)


@app.command("demo")
def run_demo(
    name: Annotated[Literal["bearing", "frame"], typer.Argument()] = "bearing",
    out: OutputOption = Path("demo"),
    overwrite: OverwriteOption = False,
) -> None:
    """Cross every defence with every attack on simulated data, with no download. With Dask, on several cores."""
    workers = min(4, os.cpu_count() or 1) if find_spec("distributed") else None
    file = Path(__file__).with_name("demos") / f"{name}.toml"
    _exit_on_error(_run_and_print(file, out, overwrite=overwrite, workers=workers))


@app.command("report")
def render_report(
    out: ReportArgument, pdf: Annotated[bool, typer.Option("--pdf", help="Also make certificate.pdf.")] = False
) -> None:
    """Render the report again from its stored results."""
    with _handle_errors():
        from shaketable.reports.folder import rerender_report

        typer.echo("\n".join(map(str, rerender_report(out, pdf))))


@app.command("verify")
def verify_report(
    out: ReportArgument,
    audit: Annotated[
        Path | None, typer.Option(help="The audit file, if you trust it: the code beside it is run.")
    ] = None,
) -> None:
    """Check a report against its evidence. Exits 0 if all agrees, and 1 if anything differs."""
    with _handle_errors():
        from shaketable.reports.folder import open_report
        from shaketable.reports.text.wording import replace_control_characters

        open_report(out)  # before torch is imported, so that an invalid directory is refused at once

        with pause_garbage_collection():
            from shaketable.harness import verification

        result = verification.verify(out, audit)
    lines = result.differences[:MAX_DIFFERENCE_COUNT] or [f"Checked {item}." for item in result.checked]
    if (omitted_count := len(result.differences) - MAX_DIFFERENCE_COUNT) > 0:
        lines.append(f"And {omitted_count:,} more differences.")
    lines += [*result.notes, "All agree." if result.agrees else "The report is NOT verified."]
    typer.echo("\n".join(map(replace_control_characters, lines)))
    raise typer.Exit(Exit.PASSED if result.agrees else Exit.FAILED)


@app.command("compare")
def compare_reports(old: ReportArgument, new: ReportArgument) -> None:
    """Pair the examples of two reports. Exits 1 on a significant loss of robustness."""
    with _handle_errors():
        from shaketable.reports import comparison, folder

        result = comparison.compare(folder.read(old), folder.read(new))
        typer.echo(str(result))
    raise typer.Exit(Exit.FAILED if result.loss else Exit.PASSED)


@app.command("export")
def export_model(
    model: Annotated[Path, typer.Argument(help="A saved model, such as one in a report's defended/ directory.")],
    onnx: Annotated[Path, typer.Argument(help="The ONNX file to write.")],
    trusted: Annotated[list[str] | None, typer.Option(help="A module of yours that the model is made of.")] = None,
) -> None:
    """Export a saved model to ONNX, with its preprocessing, and check that it gives the same outputs."""
    with _handle_errors():
        if onnx.exists():
            raise InputError(f"{onnx} would be overwritten. Choose another name.")

        from shaketable.harness.config.user_code import use_import_directory
        from shaketable.models.exporting import export_onnx

        with use_import_directory(Path()):
            export_onnx(model, onnx, trusted=trusted or ())
    typer.echo(f"The model is in {onnx}")


@app.command("reproduce")
def reproduce_paper(
    paper: Literal["champneys", "saem"],
    out: OutputOption = Path("reproduction"),
    data: Annotated[
        Path | None, typer.Option(help="LANL's or CWRU's files. Without them, the data is simulated.")
    ] = None,
    full: Annotated[bool, typer.Option(help="Use the paper's own settings, which can take hours.")] = False,
) -> None:
    """Repeat a paper's experiments, and write a page with its figures beside the results."""
    with _handle_errors():
        from shaketable.core.torch_settings import configure_torch
        from shaketable.reproductions.page import prepare_directory, write_page

        prepare_directory(out)
        experiments = import_module(f"shaketable.reproductions.{paper}.experiments")
        with configure_torch():
            page = write_page(experiments.reproduce_paper(data, full, lambda step: typer.echo(step, err=True)), out)
    typer.echo(f"The page is in {page}")


@app.command("init")
def create_audit_file(data: Annotated[Path | None, typer.Argument(help="A directory of recordings.")] = None) -> None:
    """Write a commented audit.toml, and a manifest of the recordings, in the current directory."""
    with _handle_errors():
        from shaketable.cli import starter

        starter.write_starter_files(data, Path(), Console())


@app.command("inspect")
def inspect_data(
    data: Annotated[Path, typer.Argument(help="A recording, a directory, a manifest or an audit file.")],
) -> None:
    """Show what is read from your files."""
    with _handle_errors():
        from shaketable.cli import inspection

        readable = inspection.inspect_path(data, Console())
    raise typer.Exit(Exit.PASSED if readable else Exit.ERROR)


def _run_and_print(path: Path, out: Path, **options: Any) -> "Audit":
    with _handle_errors():
        from shaketable.harness.config.audit_file import AuditFile

        file = AuditFile.from_path(path)
        if options["workers"]:
            start_fork_server()
        with pause_garbage_collection():
            from shaketable.harness.audit import audit
            from shaketable.reports.terminal import print_results

        results = audit(file, out, **options)
        print_results(results, Console())
    typer.echo(f"\nThe report is in {out / 'report.html'}")
    return results


def _exit_with_verdict(results: "Audit") -> None:
    from shaketable.reports.hardening import list_final_verdicts

    verdicts = {verdict.verdict for verdict in list_final_verdicts(results)}
    if "fail" in verdicts:
        raise typer.Exit(Exit.FAILED)
    _exit_on_error(results)
    raise typer.Exit(Exit.INCONCLUSIVE if "inconclusive" in verdicts else Exit.PASSED)


def _exit_on_error(results: "Audit") -> None:
    if any(cell.status == "error" for cell in results.cells):
        raise typer.Exit(Exit.ERROR)


@contextmanager
def _handle_errors() -> Iterator[None]:
    """Print an ``InputError`` without a traceback. Any exception exits with 2, never with a verdict's code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        yield
    except InputError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(Exit.ERROR) from None
    except (Exception, SystemExit) as error:  # the user's code may call sys.exit(0)
        sys.excepthook(type(error), error, error.__traceback__)
        raise typer.Exit(Exit.ERROR) from None
