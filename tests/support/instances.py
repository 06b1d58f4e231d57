"""Draw valid values of a schema, and write them as a model might. This shares no code with ours."""

import json
import math
from re import _parser

import jsonschema

_WORDS = ["", "tea", "Oslø", "a b", 'say "hi"', "名前", "👋", "a\\b", "x\ny", "}{][,:", "</p>"]
_NUMBERS = [0, 1, -7, 31, 1234567890123456789, -(10**30), 0.5, -2.25, 1e-9, 6e20, 3.0]
_KEYS = ["extra", "first name", "z9", "é", "a.b", "$x"]
_FORMATS = {
    "date": ["2024-02-29", "0987-11-30"],
    "time": ["23:59:59Z", "08:00:00.123456789+05:45"],
    "date-time": ["2024-02-29T12:00:00Z", "1999-12-31t23:59:59.5-08:00"],
    "duration": ["P3DT2H", "P1W"],
    "email": ["sam@example.com", "o'neil+x@mail.example"],
    "hostname": ["example.com", "localhost", "a-1.B2"],
    "uri": ["https://example.com/a?b=c#d", "urn:isbn:1", "file:///tmp/a%20b"],
    "ipv4": ["10.0.0.255"],
    "ipv6": ["::1", "2001:db8::8a2e:370:7334"],
    **dict.fromkeys(["uuid", "uuid4"], ("123e4567-e89b-42d3-A456-426614174000",)),
}
_TYPES = ["string", "number", "boolean", "null", "array", "object"]


def validator_of(schema):
    drafts = jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator
    named = jsonschema.validators.validator_for(schema, None)
    draft = named or next(d for d in drafts if d(d.META_SCHEMA).is_valid(schema))
    formats = jsonschema.FormatChecker(_FORMATS.keys() & jsonschema.FormatChecker.checkers)
    formats.checks("uuid4")(lambda value: formats.conforms(value, "uuid"))  # pydantic's own
    return draft(schema, format_checker=formats)


def valid_values(schema, rng, count):
    """Return up to `count` values, which the `jsonschema` package has found valid."""
    validator = validator_of(schema)
    found = []
    for attempt in range(30 * count):
        try:
            value = _Drawer(schema, rng, richness=0.7 / (1 + attempt % 8)).draw(schema, 0)
        except (LookupError, ValueError, RecursionError):
            continue
        if len(json.dumps(value)) < 700 and validator.is_valid(value):
            found.append(value)
        if len(found) == count:
            break
    return found


class _Drawer:
    def __init__(self, root, rng, richness):
        self.root = root
        self.rng = rng
        self.richness = richness  # the chance of each thing that may be left out

    def draw(self, schema, depth):
        schema = self._flat(schema)
        rng = self.rng
        if "const" in schema or "enum" in schema:
            return rng.choice(schema.get("enum") or [schema["const"]])
        usual = ["object"] if "properties" in schema else _TYPES[: 6 if depth < 6 else 4]
        types = schema.get("type", usual)
        kind = types if isinstance(types, str) else rng.choice(types)
        if kind in ("boolean", "null"):
            return rng.random() < 0.5 if kind == "boolean" else None
        return getattr(self, f"_{kind}")(schema, depth + 1)

    def _flat(self, schema):
        flat = dict(schema) if isinstance(schema, dict) else {}
        parts = list(flat.pop("allOf", ()))
        parts += [self.rng.choice(flat.pop(key)) for key in ("anyOf", "oneOf") if key in flat]
        if reference := flat.pop("$ref", None):
            target = self.root
            for step in reference.partition("#")[2].split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/")]
            parts.append(target)
        for part in map(self._flat, parts):
            properties = part.get("properties", {}) | flat.get("properties", {})
            required = [*part.get("required", ()), *flat.get("required", ())]
            flat = part | flat | {"required": required}
            flat |= {"properties": properties} if properties else {}
        return flat

    def _wants(self, depth):
        return self.rng.random() < self.richness / math.sqrt(depth)

    def _object(self, schema, depth):
        listed = schema.get("properties", {})
        others = schema.get("additionalProperties", True)
        members = {name: own for name, own in listed.items() if self._wants(depth)}
        members |= {name: listed.get(name, others) for name in schema.get("required", ())}
        for pattern, own in schema.get("patternProperties", {}).items():
            members |= {self._matching(_parser.parse(pattern)): own} if self._wants(1) else {}
        while others is not False and self._wants(depth):
            members.setdefault(self.rng.choice(_KEYS), others)
        names = self.rng.sample(list(members), len(members))
        return {name: self.draw(members[name], depth) for name in names}

    def _array(self, schema, depth):
        items = schema.get("items", {})
        first = schema.get("prefixItems", items if isinstance(items, list) else [])
        count = max(schema.get("minItems", 0), len(first))
        while count < schema.get("maxItems", 9) and self._wants(depth):
            count += 1
        return [self.draw(first[n] if n < len(first) else items, depth) for n in range(count)]

    def _integer(self, schema, depth):
        return math.ceil(self._number(schema, depth))

    def _number(self, schema, _):
        low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
        high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
        near = [low, high, low + 1, high - 1, (low + high) / 2, *_NUMBERS]
        return self.rng.choice([n for n in near if low <= n <= high and math.isfinite(n)])

    def _string(self, schema, _):
        if schema.get("format") in _FORMATS:
            return self.rng.choice(_FORMATS[schema["format"]])
        if "pattern" in schema:
            return self._matching(_parser.parse(schema["pattern"]))
        word = self.rng.choice(_WORDS)[: schema.get("maxLength")]
        return word.ljust(schema.get("minLength", 0), "x")

    def _matching(self, nodes):
        return "".join(self._matching_one(kind.name, value) for kind, value in nodes)

    def _matching_one(self, kind, value):
        rng = self.rng
        match kind:
            case "LITERAL":
                return chr(value)
            case "RANGE":
                return chr(rng.randint(*value))
            case "IN":
                return "q" if value[0][0].name == "NEGATE" else self._matching([rng.choice(value)])
            case "CATEGORY":
                return "q" if "NOT" in value.name else " " if "SPACE" in value.name else "7"
            case "BRANCH":
                return self._matching(rng.choice(value[1]))
            case "SUBPATTERN":
                return self._matching(value[3])
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = value
                count = rng.randint(least, min(most, least + 3))
                return "".join(self._matching(body) for _ in range(count))
        return "" if kind.startswith(("AT", "ASSERT")) else "q"


def as_json(value, rng):
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,", " : ")])
    indent = rng.choice([None, None, 1, "\t"])
    text = json.dumps(value, ensure_ascii=rng.random() < 0.3, indent=indent, separators=separators)
    return text.replace("\n", "\r\n") if rng.random() < 0.1 else text


def in_gemmas_notation(value, rng=None):
    """With no `rng`, this is as its template writes it."""
    space = rng.choice(["", "", " "]) if rng else ""
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, list):
        return f"[{f',{space}'.join(in_gemmas_notation(each, rng) for each in value)}]"
    if not isinstance(value, dict):
        return json.dumps(value)
    members = []
    for key, each in value.items():
        is_bare = key == key.strip() != "" and not set(key) & set('{}[],:"')
        is_bare = is_bare and (not rng or rng.random() < 0.8)
        name = key if is_bare else in_gemmas_notation(key, rng)
        members.append(f"{name}:{space}{in_gemmas_notation(each, rng)}")
    return f"{{{f',{space}'.join(members)}}}"
