"""A batch's results file, which is also what a later start of the batch goes on from.

While the batch runs, each change is a line added to it. When it ends there is one line for each job, in order.
"""

import fcntl
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from ..errors import MeaError
from ..reports.models import Report


class JobResult(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    status: str
    """A run's status; `pending` if it has not begun; `error` if it could not."""
    reason: str | None = None
    project: str | None = None
    run_id: str | None = None
    applied: bool = False
    verified: int = 0
    contracts: int = 0
    seconds: float = 0
    tokens: int = 0
    cost: float | None = 0
    """None if a model's price is unknown."""
    asked: str | None = None
    """A digest of the job with its plan. A job that has changed is a new one."""

    def with_report(self, report: Report) -> Self:
        roles = report.cost.values()
        costs = [role.cost for role in roles if role.input_tokens or role.output_tokens or role.cost]
        return self.model_copy(
            update={
                "status": report.status,
                "reason": report.reason,
                "applied": report.applied,
                "verified": sum(contract.status == "verified" for contract in report.contracts),
                "contracts": len(report.contracts),
                "seconds": round((report.finished or report.started) - report.started, 3),
                "tokens": sum(role.input_tokens + role.output_tokens for role in roles),
                "cost": None if None in costs else sum(filter(None, costs)),
            }
        )

    def ended(self, status: str, reason: str | None) -> Self:
        return self.model_copy(update={"status": status, "reason": reason})


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self._file.fileno()), path.stat()):
                raise BlockingIOError
            self.latest = self._read()
        except BlockingIOError:
            self._file.close()
            raise MeaError(f"Another `mea batch` is writing {path}. Wait for it to end.") from None
        except BaseException:
            self._file.close()
            raise

    def _read(self) -> dict[str, JobResult]:
        self._file.seek(0)
        *lines, torn = self._file.read().split(b"\n")
        found: dict[str, JobResult] = {}
        for number, line in enumerate((*lines, torn), 1):
            try:
                if line.strip():
                    result = JobResult.model_validate(json.loads(line))
                    found[result.id] = result
            except ValueError as error:
                # A power cut may have left half of the last line.
                is_half = isinstance(error, json.JSONDecodeError) and line.startswith(b'{"id": '[: len(line)])
                if line is torn and is_half:
                    self._file.truncate(self._file.tell() - len(torn))
                    return found
                raise MeaError(
                    f"Line {number} of {self.path} is not a job's result. Name another file with `--results`."
                ) from None
        if torn:
            self._file.write(b"\n")
        return found

    def add(self, result: JobResult) -> None:
        self._file.write(_line(result))
        self._file.flush()
        os.fsync(self._file.fileno())
        self.latest[result.id] = result

    def close(self, results: Iterable[JobResult]) -> None:
        """Jobs that are no longer in the batch stay at the end, in case they come back."""
        final = {result.id: result for result in results}
        gone = [result for name, result in self.latest.items() if name not in final and result.run_id]
        with self._file, (new := self.path.with_name(f".{self.path.name}.new")).open("wb") as file:
            file.writelines(map(_line, (*final.values(), *gone)))
            file.flush()
            os.fsync(file.fileno())
            new.replace(self.path)


def _line(result: JobResult) -> bytes:
    return json.dumps(result.model_dump()).encode() + b"\n"
