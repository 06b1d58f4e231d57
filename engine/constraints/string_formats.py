"""The values of `format` that are enforced, each as two sets of regexes."""

from typing import NamedTuple


class Format(NamedTuple):
    valid: tuple[str, ...]  # a valid string matches all of these
    usual: str = ""  # also required while steering, so that strict libraries accept the string


_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(?!0000)(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_USUAL_TIME = r"[\d:]+(\.\d{1,6})?(Z|[+-](0\d|1[0-4]):[0-5][05])"
_CLOCK = r"T(?=\d)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?"

_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(max_count: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{max_count - 1}}})?" if max_count else ""


_IPV6 = "|".join(
    [
        f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})",
        *(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)),
        *(f"{_groups(before)}::({_GROUP}:){{0,{5 - before}}}{_IPV4}" for before in range(6)),
    ]
)
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_USUAL_HOST = r"([a-z0-9]+(-[a-z0-9]+)*\.)+[a-z]{2,12}"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_MAILBOX = (
    rf'({_ATOM}(\.{_ATOM})*|"([ !#-\[\]-~]|\\[ -~])*")@({_HOST}|\[({_IPV4}|IPv6:({_IPV6}))\])'
)
_RESERVED_DOMAIN = r"(?!.*\.(arpa|invalid|local|localhost|onion|test)$)"

_ESCAPE = f"%{_HEX}{_HEX}"
_IN_A_HOST = r"\w.~!$&'()*+,;=-"
_AUTHORITY = rf"(([:{_IN_A_HOST}]|{_ESCAPE})*@)?(\[({_IPV6})\]|([{_IN_A_HOST}]|{_ESCAPE})*)(:\d*)?"
_URI_TEXT = rf"([/?:@{_IN_A_HOST}]|{_ESCAPE})*"
_AFTER_SCHEME = rf"(//{_AUTHORITY}([/?]{_URI_TEXT})?|(?!//){_URI_TEXT})(#{_URI_TEXT})?"

FORMATS = {
    "date": Format((_DATE,), r"[12].*"),
    "time": Format((_TIME,), _USUAL_TIME),
    "date-time": Format((f"{_DATE}[Tt]{_TIME}",), rf"[12][\d-]+T{_USUAL_TIME}"),
    "duration": Format((rf"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?({_CLOCK})?)",), r"P(T?\d{1,4}[A-Z])+"),
    "uuid": Format((f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",)),
    "uuid4": Format((f"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}",)),
    "email": Format(
        (_MAILBOX, ".{1,64}@[^@]*", ".{1,254}"), rf"{_RESERVED_DOMAIN}[\w.+-]+@{_USUAL_HOST}"
    ),
    "hostname": Format((_HOST, ".{1,253}")),
    "uri": Format(
        (f"[A-Za-z][A-Za-z0-9+.-]*:{_AFTER_SCHEME}",),
        rf"https?://({_USUAL_HOST}|localhost|{_IPV4})(:[1-9]\d{{1,3}})?([/?#].*)?",
    ),
    "ipv4": Format((_IPV4,)),
    "ipv6": Format((_IPV6,)),
}
