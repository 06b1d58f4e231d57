"""The output file is also the only record of how far a batch has come.

Whole lines are appended in the input's order, so after a kill only the last can be torn.
docs/batch.md has the format.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO

from api.cli.batch.rows import Json, Row
from engine import EngineError, InvalidRequest

VERSION = 1
_OPENING = b'{"row": 1, "line": '
_SYNC_SECONDS = 5.0
_START_OVER = "Choose another -o, or delete it to start over"


class Output:
    def __init__(self, file: FileIO, path: str) -> None:
        self._file, self._path = file, path
        self._settings: Json = {}
        self._size = 0  # of the whole lines
        self._synced_at = time.monotonic()
        self.rows = self.failures = 0

    @property
    def dtype(self) -> str:
        """This is the type that the finished rows were computed in, if there are any."""
        return str(self._settings.get("dtype", ""))

    def skip_finished(self, rows: Iterator[Row]) -> None:
        """Consume the `rows` that the file already answers, and check that they are the same."""
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            if not _OPENING.startswith(lines.read(len(_OPENING))):
                raise InvalidRequest(
                    f"{self._path} exists, and is no batch's output. {_START_OVER}"
                )
            lines.seek(0)
            for line in lines:
                if line.endswith(b"\n"):
                    record = self._read(line)
                    self._compare(record, next(rows, None))
                    self._count(record, line)

    def begin(self, settings: Json) -> None:
        """Check that the settings are those of the earlier run, then drop a torn last line."""
        for name, now in json.loads(json.dumps(settings)).items():
            if self.rows and (before := self._settings.get(name)) != now:
                raise InvalidRequest(
                    f"{self._path} was written with {name} {json.dumps(before)}, not "
                    f"{json.dumps(now)}, and resumes only with the same. {_START_OVER}"
                )
        self._settings = settings
        with self._writing():
            self._file.truncate(self._size)

    def append(self, row: Row, result: Json) -> None:
        record: Json = {"row": self.rows + 1, "line": row.line, "digest": row.digest}
        if row.label is not None:
            record["custom_id"] = row.label
        record |= result
        if not self.rows:
            record["batch"] = {"version": VERSION, "settings": self._settings}
        line = rest = json.dumps(record).encode() + b"\n"
        with self._writing():
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
        self._count(record, line)
        if time.monotonic() > self._synced_at + _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()

    def _count(self, record: Json, line: bytes) -> None:
        self.rows += 1
        self.failures += "error" in record
        self._size += len(line)

    def _read(self, line: bytes) -> Json:
        try:
            record = json.loads(line)
            if not self.rows:
                version = record["batch"]["version"]
                if version != VERSION:
                    raise EngineError(
                        f"{self._path} has format {version}, and this release reads {VERSION}. "
                        "Upgrade unmask, or choose another -o"
                    )
                self._settings = dict(record["batch"]["settings"])
            if record["row"] == self.rows + 1:
                return record
        except (ValueError, KeyError, TypeError):
            pass
        raise InvalidRequest(
            f"line {self.rows + 1} of {self._path} is not the row that was written there. "
            "Remove it and the lines after it to resume"
        )

    def _compare(self, record: Json, row: Row | None) -> None:
        if row is None or record.get("digest") != row.digest:
            fault = f"does not answer line {row.line}" if row else "is past the input's end"
            raise InvalidRequest(
                f"{self._path} is another input's output: its row {record['row']} {fault}. "
                + _START_OVER
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EngineError(f"cannot write {self._path}: {error.strerror}") from None


@contextmanager
def open_output(path: str, input_path: str) -> Iterator[Output]:
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise InvalidRequest(f"-o must be a file, from which a run can resume, and {path} is not")
    try:
        file = FileIO(path, "a+")
    except OSError as error:
        raise InvalidRequest(f"cannot write {path}: {error.strerror}") from None
    with file:
        if os.path.samestat(
            os.fstat(file.fileno()), os.stat(0 if input_path == "-" else input_path)
        ):
            raise InvalidRequest(f"{path} is the input itself. Choose another -o")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which ends with its process
        except BlockingIOError:
            raise InvalidRequest(f"another batch is writing {path}") from None
        except OSError as error:
            raise EngineError(f"cannot lock {path}: {error.strerror}. Use a local disk") from None
        yield Output(file, path)
