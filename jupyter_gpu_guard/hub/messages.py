"""What users' servers and the service say to each other.

No message has a place for a notebook's name, a path or a command line. Users control their own
servers, so everything that a server sends is bounded. Unknown fields are ignored, which lets the
two sides be upgraded separately.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field

from ..model import Activity, Basis
from ..units import TIB

MAX_BODY_BYTES = 128 * 1024
MAX_GPUS = 64
MAX_HOLDINGS = 200
MAX_PIDS = 16

Size = Annotated[int, Field(ge=0, le=64 * TIB)]
Name = Annotated[str, Field(max_length=255)]
Uuid = Annotated[str, Field(pattern=r"^[A-Za-z0-9/-]{1,100}$")]
Uuids = Annotated[tuple[Uuid, ...], Field(min_length=1, max_length=MAX_GPUS)]
Pid = Annotated[int, Field(ge=0, lt=2**32)]
Moment = Annotated[
    AwareDatetime,
    Field(
        ge=datetime(1970, 1, 1, tzinfo=timezone.utc), le=datetime(9000, 1, 1, tzinfo=timezone.utc)
    ),
    AfterValidator(lambda moment: moment.astimezone(timezone.utc)),
]
Relief = Literal["release", "park"]
Choice = Relief | Literal["keep"]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class GpuReport(Message):
    uuid: Uuid
    index: Annotated[int, Field(ge=0, le=1024)]
    name: Name
    total_bytes: Size | None = None
    used_bytes: Size | None = None
    free_bytes: Size | None = None
    utilization_percent: Annotated[int, Field(ge=0, le=100)] | None = None


class Holding(Message):
    """What one of the user's holders has on one GPU."""

    gpu: Uuid
    bytes: Size | None
    basis: Basis = "driver"
    state: Activity = "unknown"
    idle_since: Moment | None = None
    pids: Annotated[tuple[Pid, ...], Field(max_length=MAX_PIDS)] = ()
    is_kernel: bool = False


class Report(Message):
    """One server's view. Its user is the owner of the token that sent it."""

    server: Name = ""
    node: Name
    interval_seconds: Annotated[float, Field(gt=0, le=3600)] = 10
    age_seconds: Annotated[float, Field(ge=0, le=1e9)] = 0
    gpus: Annotated[tuple[GpuReport, ...], Field(max_length=MAX_GPUS)] = ()
    holdings: Annotated[tuple[Holding, ...], Field(max_length=MAX_HOLDINGS)] = ()


class Share(Message):
    """What one user has on one GPU. It is idle since the last of its idle holders stopped."""

    gpu: str
    bytes: int | None
    basis: Basis
    state: Activity
    idle_bytes: int
    idle_since: AwareDatetime | None
    pids: tuple[int, ...]


class Neighbour(Message):
    """Another user on a GPU of this server. ``user`` is None when users are anonymous."""

    id: str
    user: str | None
    shares: tuple[Share, ...]


class Ask(Message):
    neighbour: Name
    gpus: Uuids
    note: Annotated[str, Field(max_length=200)] = ""


class Answer(Message):
    """The owner's answer. It has no free text, since outcomes and refusals name notebooks."""

    choice: Choice
    automatic: bool = False
    freed_bytes: Size | None = None
    reason: Annotated[str, Field(pattern=r"^[a-z_]{1,40}$")] | None = None


class Request(Message):
    """A user's request for memory, or an admin's when it names the ``relief`` to carry out."""

    id: str
    at: AwareDatetime
    asker: str
    owner: str
    server: str
    gpus: Uuids
    note: str = ""
    relief: Relief | None = None
    answer: Answer | None = None


class News(Message):
    """The reply to a report."""

    neighbours: tuple[Neighbour, ...] = ()
    incoming: tuple[Request, ...] = ()
    outgoing: tuple[Request, ...] = ()
    budget_bytes: int | None = None


def overall_state(states: Iterable[Activity]) -> Activity:
    """Several things are idle only when each of them is."""
    distinct = set(states)
    return "busy" if "busy" in distinct else "idle" if distinct == {"idle"} else "unknown"
