"""The batch's output file, which is also its only checkpoint.

New rows are appended in input order, so a kill can leave only the last line incomplete. Retried
rows are written into a copy of the file, which then replaces it. docs/batch.md has the format.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from io import FileIO

from api.cli.batch.files import replacing, writing
from api.cli.batch.rows import Json, Row
from engine import EngineError, InvalidRequest

VERSION = 1
_FILE_PREFIX = b'{"row": 1, "line": '
_SAVE_SECONDS = 1.0  # the minimum interval between saves
_SAVE_SHARE = 0.05  # the maximum share of the time that is spent saving
_START_OVER = "Choose another -o, or delete it to start over"


class Output:
    def __init__(self, file: FileIO, path: str) -> None:
        self._file = file
        self._path = path
        self._settings: Json = {}
        self._size = 0  # bytes in complete lines
        self._retried: dict[int, bytes] = {}  # by row number: new lines for the next save
        self._save_at = time.monotonic() + _SAVE_SECONDS
        self.rows = 0
        self.truncated = 0
        self.failed: set[int] = set()
        self.to_retry: set[int] = set()  # the failed rows that will run again

    @property
    def done(self) -> int:
        return self.rows - len(self.to_retry)

    @property
    def dtype(self) -> str:
        """The dtype that the finished rows were computed in, or "" if there are none."""
        return str(self._settings.get("dtype", ""))

    def check(self, rows: Iterator[Row], retry_errors: bool) -> None:
        """Check that the file's records match these rows, and find the rows to retry.

        A row that failed may have been edited since, in which case it is retried.
        """
        if not _FILE_PREFIX.startswith(os.pread(self._file.fileno(), len(_FILE_PREFIX), 0)):
            raise InvalidRequest(f"{self._path} exists, and is no batch's output. {_START_OVER}")
        for line in self._lines():
            record = self._read(line)
            row = next(rows, None)
            is_same = row and record.get("digest") == row.digest
            if not row or not (is_same or "error" in record):
                problem = f"does not answer line {row.line}" if row else "is past the input's end"
                raise InvalidRequest(
                    f"{self._path} is another input's output: its row {record['row']} {problem}. "
                    + _START_OVER
                )
            self.rows += 1
            self._size += len(line)
            self._count(record)
            if "error" in record and (retry_errors or not is_same):
                self.to_retry.add(self.rows)

    def begin(self, settings: Json) -> None:
        """Check that the settings match the earlier run's, then drop an incomplete last line."""
        settings = json.loads(json.dumps(settings))
        names = [name for name in settings | self._settings if name != "fingerprint"]
        for name in names if self.rows else ():
            before = self._settings.get(name)
            now = settings.get(name)
            if before != now:
                raise InvalidRequest(
                    f"{self._path} was written with {name} {json.dumps(before)}, not "
                    f"{json.dumps(now)}, and resumes only with the same. {_START_OVER}"
                )
        # The field is optional in this version of the format.
        if self._settings.get("fingerprint") not in (None, settings["fingerprint"]):
            raise InvalidRequest(
                f"the files of {settings['model']} have changed since {self._path} was begun, and "
                f"it resumes only with the same weights. {_START_OVER}"
            )
        self._settings = settings
        with writing(self._path):
            self._file.truncate(self._size)

    def put(self, number: int, row: Row, result: Json) -> None:
        record: Json = {"row": number, "line": row.line, "digest": row.digest}
        if row.label is not None:
            record["custom_id"] = row.label
        record |= result
        if number == 1:
            record["batch"] = {"version": VERSION, "settings": self._settings}
        line = json.dumps(record).encode() + b"\n"
        if number in self.to_retry:
            self._retried[number] = line
            self.to_retry.remove(number)
        else:
            with writing(self._path):
                while line:
                    line = line[os.write(self._file.fileno(), line) :]
            self.rows += 1
        self._count(record)
        if time.monotonic() > self._save_at:
            self.save()

    def save(self) -> None:
        began = time.monotonic()
        if self._retried:
            with ExitStack() as close_on_error:
                with replacing(self._path) as temporary, temporary.open("wb") as copy:
                    # Lock the copy before the rename, so that no other run can start in between.
                    new = close_on_error.enter_context(_locked(str(temporary)))
                    copy.writelines(
                        self._retried.get(number, line)
                        for number, line in enumerate(self._lines(), 1)
                    )
                close_on_error.pop_all()
            old = self._file
            self._file = new
            self._retried = {}
            old.close()
        with writing(self._path):
            os.fsync(self._file.fileno())
        now = time.monotonic()
        self._save_at = now + max(_SAVE_SECONDS, (now - began) / _SAVE_SHARE)

    def records(self) -> Iterator[Json]:
        return map(json.loads, self._lines())

    def close(self) -> None:
        self._file.close()

    def _lines(self) -> Iterator[bytes]:
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            yield from (line for line in lines if line.endswith(b"\n"))

    def _count(self, record: Json) -> None:
        if "error" in record:
            self.failed.add(record["row"])
        else:
            self.failed.discard(record["row"])
        if record.get("finish_reason") == "length":
            self.truncated += 1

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


@contextmanager
def open_output(path: str, input_path: str) -> Iterator[Output]:
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise InvalidRequest(f"-o must be a file, from which a run can resume, and {path} is not")
    source = os.stat(0 if input_path == "-" else input_path)
    if os.path.exists(path) and os.path.samestat(os.stat(path), source):
        raise InvalidRequest(f"{path} is the input itself. Choose another -o")
    with closing(Output(_locked(path), path)) as output:
        yield output


def _locked(path: str) -> FileIO:
    with ExitStack() as close_on_error:
        try:
            file = close_on_error.enter_context(FileIO(path, "a+"))
        except OSError as error:
            raise InvalidRequest(f"cannot write {path}: {error.strerror}") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # released when the process exits
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                raise BlockingIOError  # another run replaced the file after we opened it
        except BlockingIOError:
            raise InvalidRequest(f"another batch is writing {path}") from None
        except OSError as error:
            raise EngineError(f"cannot lock {path}: {error.strerror}. Use a local disk") from None
        close_on_error.pop_all()
        return file
