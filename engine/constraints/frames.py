"""A frame is a parser's state at one point of a text. These frames know nothing of schemas.

No frame is ever changed, so the state after any token can be kept and gone back to. Where a text
can be read in several ways there are several frames, and where it is wrong there are none. A frame
that has read all of its part calls `then`, which returns the frames for what follows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

Frames = tuple["Frame", ...]
Then = Callable[[], Frames]

WHITESPACE = b" \t\n\r"
MOST_WHITESPACE = 1024  # bytes in a row, outside strings
# Among suggestions, this says that the rest would make the text longer than it has to be.
DETOUR = b""


class Frame:
    __slots__ = ()

    def step(self, byte: int) -> Frames:
        raise NotImplementedError

    def skim(self, data: bytes, start: int) -> tuple[Frame, int]:
        """Read a run of bytes that need no care, all at once. Return the next frame and index."""
        return self, start

    def suggestions(self) -> Iterable[bytes]:
        """Yield bytes that may bring the text closer to its end, the likeliest first."""
        return ()

    @property
    def is_complete(self) -> bool:
        """Whether the reply may end here."""
        return False

    @property
    def is_free(self) -> bool:
        """Whether this is free text or a thought, in which no marker has been begun."""
        return False


def step_all(frames: Frames, byte: int) -> Frames:
    if len(frames) == 1:
        return frames[0].step(byte)
    return tuple([after for frame in frames for after in frame.step(byte)])


class End(Frame):
    is_complete = True

    def step(self, byte: int) -> Frames:
        return ()


END: Frames = (End(),)


@dataclass(slots=True)
class Rest(Frame):
    """Whatever follows from `start` on is no part of what was being read."""

    start: int

    def step(self, byte: int) -> Frames:
        return (self,)

    def skim(self, data: bytes, start: int) -> tuple[Frame, int]:
        return self, len(data)


@dataclass(slots=True)
class Literal(Frame):
    text: bytes
    then: Then

    def step(self, byte: int) -> Frames:
        if byte != self.text[0]:
            return ()
        return (Literal(self.text[1:], self.then),) if len(self.text) > 1 else self.then()

    def suggestions(self) -> Iterable[bytes]:
        return (self.text,)


@dataclass(slots=True)
class Group(Frame):
    """This acts as its frames do. Its subclasses change one thing each."""

    frames: Frames

    def step(self, byte: int) -> Frames:
        return step_all(self.frames, byte)

    def suggestions(self) -> Iterable[bytes]:
        return (each for frame in self.frames for each in frame.suggestions())

    @property
    def is_complete(self) -> bool:
        return any(frame.is_complete for frame in self.frames)


@dataclass(slots=True)
class Space(Group):
    """White space may come before the frames."""

    length: int = 0

    def step(self, byte: int) -> Frames:
        if byte not in WHITESPACE:
            return step_all(self.frames, byte)
        return (Space(self.frames, self.length + 1),) if self.length < MOST_WHITESPACE else ()


def spaced(*frames: Frame) -> Frames:
    return (Space(frames),) if frames else ()


def expect(*texts: bytes, then: Then) -> Frames:
    """Expect those texts in turn, with any white space before each. An empty one is left out."""
    if not texts:
        return then()
    if not texts[0]:
        return expect(*texts[1:], then=then)
    return spaced(Literal(texts[0], lambda: expect(*texts[1:], then=then)))


class Detour(Group):
    """The frames are for something that a short ending would not have."""

    def suggestions(self) -> Iterator[bytes]:
        yield DETOUR
        yield from Group.suggestions(self)


@dataclass(slots=True)
class Unsuggested(Group):
    """Until there is a `Winner`, the model may go this way by itself, but we do not."""

    applies: Callable[[], bool] = lambda: True

    def step(self, byte: int) -> Frames:
        return committed(step_all(self.frames, byte), partial(Unsuggested, applies=self.applies))

    def suggestions(self) -> Iterable[bytes]:
        return () if self.applies() else Group.suggestions(self)


class Race(Group):
    """The first of several readings to return a `Winner` is the only one that goes on."""

    def step(self, byte: int) -> Frames:
        return committed(step_all(self.frames, byte), Race)

    def skim(self, data: bytes, start: int) -> tuple[Frame, int]:
        if len(self.frames) > 1:
            return self, start
        frame, stop = self.frames[0].skim(data, start)
        return Race((frame,)), stop

    @property
    def is_free(self) -> bool:
        return all(frame.is_free for frame in self.frames)


class Winner(Group):
    pass


def win(frames: Frames) -> Frames:
    return (Winner(frames),) if frames else ()


def committed(frames: Frames, group: Callable[[Frames], Frame]) -> Frames:
    """Return the frames of the first winner. With none, keep the frames in their group."""
    for frame in frames:
        if isinstance(frame, Winner):
            return frame.frames
    return (group(frames),) if frames else ()


class Scanner(Frame):
    """Free text, in which each trigger leads on to its own frames."""

    def __init__(self, triggers: Mapping[bytes, Then], may_end: bool, begun: bytes = b"") -> None:
        """`begun` is the end of the text, if that is the start of a trigger."""
        self._triggers = triggers
        self._may_end = may_end
        self._begun = begun

    def step(self, byte: int) -> Frames:
        begun = self._begun + bytes([byte])
        while begun and not any(trigger.startswith(begun) for trigger in self._triggers):
            begun = begun[1:]
        if begun in self._triggers:
            return self._triggers[begun]()
        return (Scanner(self._triggers, self._may_end, begun),)

    def skim(self, data: bytes, start: int) -> tuple[Frame, int]:
        if self._begun:
            return self, start
        places = (data.find(trigger[0], start) for trigger in self._triggers)
        return self, min((place for place in places if place >= 0), default=len(data))

    def suggestions(self) -> Iterable[bytes]:
        return (trigger.removeprefix(self._begun) for trigger in self._triggers)

    @property
    def is_complete(self) -> bool:
        return self._may_end

    @property
    def is_free(self) -> bool:
        return not self._begun
