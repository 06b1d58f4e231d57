"""The entry point of `unmask batch`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from rich import progress

from api.cli.batch import export, running
from api.cli.batch.output import Output, open_output
from api.cli.batch.reading import Rows, open_input
from api.cli.batch.remote import RemoteEngine
from api.cli.batch.rows import Json, Row, RowDefaults
from api.cli.client import connect_remote
from api.cli.console import local_engine, note, stderr
from api.cli.options import BatchOptions, explicit_fields
from engine import EngineError, InvalidRequest, LLMEngine
from engine.constraints.admission import checked_schema
from engine.frontend.feeder import FedEngine
from engine.params.options import DTYPES, EngineOptions, Options

SOME_ROWS_FAILED = 3
_MAX_ERRORS_SHOWN = 10


def main(options: BatchOptions, decoding: Options, engine_options: EngineOptions) -> None:
    path = _output_path(options)
    if defaults := explicit_fields(decoding):
        if engine_options.default_params:
            raise InvalidRequest("give decoding flags or --default-params, not both")
        engine_options = replace(engine_options, default_params=defaults)
    seed = (engine_options.default_params or {}).get("seed", 0)
    common = RowDefaults(seed=seed, system=options.system, json_schema=options.json_schema)
    if options.json_schema is not None:  # validate it once, instead of failing on every row
        checked_schema(options.json_schema, "--json-schema")

    with open_input(options) as rows:
        if not (total := sum(1 for _ in rows())):
            raise InvalidRequest(f"{options.input} has no rows")
        if options.export:
            export.check_target(options, path, total)
        with open_output(path, options.input) as output:
            output.check(rows(), options.retry_errors)

            def answered() -> Iterator[tuple[Row, Json]]:
                return zip(rows(), output.records(), strict=False)

            if options.export:
                export.check_overwrite(options.export, answered, options.json_schema)
            with _engine(options, engine_options, output) as (engine, settings):
                output.begin(
                    settings | {"system": common.system, "json_schema": common.json_schema}
                )
                try:
                    _run(engine, rows, common, total, output)
                except (KeyboardInterrupt, SystemExit, EngineError):
                    note(f"stopped after {output.done} of {total} rows. The same command resumes")
                    raise
            if options.export:
                export.export(options.export, answered, options.json_schema)
    failed = f", {len(output.failed)} of them with an error" if output.failed else ""
    note(f"{options.export or path} has all {output.rows} rows{failed}")
    if output.truncated:
        note(f"{output.truncated} answers were cut short; --max-tokens gives a new run more room")
    if output.failed:
        note("--retry-errors runs those with an error again")
        sys.exit(SOME_ROWS_FAILED)


def _output_path(options: BatchOptions) -> str:
    path = options.output or (options.export and f"{options.export}.jsonl")
    if not path:
        raise InvalidRequest("name the file to write: -o OUT.jsonl, or --export OUT.xlsx")
    if Path(path).suffix.lower() in export.SUFFIXES:
        note(f"-o writes JSON Lines, whatever its name. For a spreadsheet, use --export {path}")
    return path


@contextmanager
def _engine(
    options: BatchOptions, engine_options: EngineOptions, output: Output
) -> Iterator[tuple[FedEngine, Json]]:
    """Yield the engine, and the settings that affect its results."""
    if options.url:
        server = connect_remote(options, engine_options, sent=["default_params"])
        remote = RemoteEngine(server, engine_options.default_params or {})
        yield remote, remote.settings
        return
    if engine_options.dtype == "auto" and output.dtype in DTYPES:
        # What `auto` means depends on the release, the machine and its free memory.
        engine_options = replace(engine_options, dtype=output.dtype)
    with local_engine(engine_options) as engine:
        yield engine, _settings(engine)


def _settings(engine: LLMEngine) -> Json:
    info = engine.model_info
    options = engine.options
    folder = Path(info.folder or "")
    is_local = info.folder and Path(info.name).resolve() == folder.resolve()
    # In the Hugging Face cache, a model's folder is under snapshots/<revision>.
    revisions = (path.name for path in (folder, *folder.parents) if path.parent.name == "snapshots")
    return {
        "model": str(folder.resolve()) if is_local else info.name,
        "revision": next(revisions, None),
        "fingerprint": info.fingerprint,
        "attention": info.attention,
        "dtype": info.dtype,
        "quantize": info.quantize,
        "defaults": options.default_params or {},
        "lora": info.adapters or None,
        "plugin": {name: rule.source_hash for name, rule in info.rules.items()} or None,
        "chat_template": info.chat_template,
    }


def _run(engine: FedEngine, rows: Rows, common: RowDefaults, total: int, output: Output) -> None:
    if output.rows:
        again = f", and {len(output.to_retry)} that failed run again" if output.to_retry else ""
        note(f"{output.done} of {total} rows were done before{again}")
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("rows, {task.fields[failures]} failed,"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=stderr,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,  # rows end in bursts, which on a slow model are minutes apart
        disable=not stderr.is_terminal,
    )
    task = bar.add_task("", total=total, completed=output.done, failures=0)
    errors = 0
    pending = (
        (n, row) for n, row in enumerate(rows(), 1) if n > output.rows or n in output.to_retry
    )
    try:
        with bar, closing(running.results(engine, pending, common)) as results:
            for number, row, result in results:
                output.put(number, row, result)
                if "error" in result:
                    errors += 1
                    if errors <= _MAX_ERRORS_SHOWN:
                        note(f"line {row.line}: {result['error']['message']}")
                bar.update(task, completed=output.done, failures=errors)
    finally:
        output.save()
