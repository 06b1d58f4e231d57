"""Parser building blocks that know nothing of schemas. A frame is a parser state.

Frames are immutable, so the state after any token can be kept for rollback. An ambiguous text has
several frames, and an invalid text has none. When a frame has read all of its part, it calls its
continuation `then`, which returns the frames for what follows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

Frames = tuple["Frame", ...]
Then = Callable[[], Frames]

WHITESPACE = b" \t\n\r"
MAX_WHITESPACE = 1024  # consecutive bytes, outside strings
# A sentinel among suggestions: the ones after it make the text longer than it has to be.
DETOUR = b""


class Frame:
    __slots__ = ()

    def step(self, byte: int) -> Frames:
        raise NotImplementedError

    def skim(self, data: bytes, start: int) -> tuple[Frame, int]:
        """Skip a run of bytes that need no checking. Return the next frame and index."""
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
        """Whether this is free text or reasoning, with no partly read marker."""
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
    """Accepts any trailing text. The bytes from `start` on are not part of what was parsed."""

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
class FrameGroup(Frame):
    """Delegates to its frames. Each subclass overrides one aspect of that."""

    frames: Frames

    def step(self, byte: int) -> Frames:
        return step_all(self.frames, byte)

    def suggestions(self) -> Iterable[bytes]:
        return (suggestion for frame in self.frames for suggestion in frame.suggestions())

    @property
    def is_complete(self) -> bool:
        return any(frame.is_complete for frame in self.frames)


@dataclass(slots=True)
class Space(FrameGroup):
    """Allows whitespace before its frames."""

    length: int = 0

    def step(self, byte: int) -> Frames:
        if byte not in WHITESPACE:
            return step_all(self.frames, byte)
        return (Space(self.frames, self.length + 1),) if self.length < MAX_WHITESPACE else ()


def spaced(*frames: Frame) -> Frames:
    return (Space(frames),) if frames else ()


def expect(*texts: bytes, then: Then) -> Frames:
    """Expect `texts` in order, with optional whitespace before each. Empty texts are skipped."""
    if not texts:
        return then()
    if not texts[0]:
        return expect(*texts[1:], then=then)
    return spaced(Literal(texts[0], lambda: expect(*texts[1:], then=then)))


class Detour(FrameGroup):
    """Wraps the frames for optional content, which a short ending would leave out."""

    def suggestions(self) -> Iterator[bytes]:
        yield DETOUR
        yield from FrameGroup.suggestions(self)


@dataclass(slots=True)
class Unsuggested(FrameGroup):
    """A path that the model may take, but that is not suggested until it returns a `Winner`."""

    applies: Callable[[], bool] = lambda: True

    def step(self, byte: int) -> Frames:
        return committed(step_all(self.frames, byte), partial(Unsuggested, applies=self.applies))

    def suggestions(self) -> Iterable[bytes]:
        return () if self.applies() else FrameGroup.suggestions(self)


class Race(FrameGroup):
    """Runs alternative parses in parallel. The first to return a `Winner` eliminates the others."""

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


class Winner(FrameGroup):
    """Tells the enclosing group to commit to these frames and drop its others."""


def win(frames: Frames) -> Frames:
    return (Winner(frames),) if frames else ()


def committed(frames: Frames, group: Callable[[Frames], Frame]) -> Frames:
    """Return the frames of the first `Winner`. If there is none, wrap the frames in `group`."""
    for frame in frames:
        if isinstance(frame, Winner):
            return frame.frames
    return (group(frames),) if frames else ()


class Scanner(Frame):
    """Scans free text for triggers, each of which continues with its own frames."""

    def __init__(self, triggers: Mapping[bytes, Then], may_end: bool, begun: bytes = b"") -> None:
        """`begun` is the suffix of the text so far that partially matches a trigger."""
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
        offsets = (data.find(trigger[0], start) for trigger in self._triggers)
        return self, min((offset for offset in offsets if offset >= 0), default=len(data))

    def suggestions(self) -> Iterable[bytes]:
        return (trigger.removeprefix(self._begun) for trigger in self._triggers)

    @property
    def is_complete(self) -> bool:
        return self._may_end

    @property
    def is_free(self) -> bool:
        return not self._begun
