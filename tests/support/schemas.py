"""Large JSON Schemas: the shapes that are known to be hard, and random ones from a seed."""

INTEGER = {"type": "integer"}
HARD_PATTERN = r"^(\w{1,20}\s?){1,50}$"
PATTERNS = [r"^[a-z]{2,6}$", r"^\d{3}-\d{2}$", r"^(ab|c){1,4}$"]
UNENFORCEABLE_PATTERNS = [r"^(?!x)[a-z]$", HARD_PATTERN]


def closed(properties, required=None):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties if required is None else required),
        "additionalProperties": False,
    }


def ref(number):
    return {"$ref": f"#/$defs/d{number}"}


def chain(length, link=lambda following: following, last=INTEGER):
    """Each definition is `link` of a reference to the next. The property `a` is the first."""
    definitions = {f"d{number}": link(ref(number + 1)) for number in range(length)}
    return closed({"a": ref(0)}) | {"$defs": definitions | {f"d{length}": last}}


def optional_properties(count):
    return closed({f"p{number}": INTEGER for number in range(count)}, required=[])


def union_product(factors):
    """Has two to the power of `factors` branches."""
    unions = [{"anyOf": [{"required": [f"{key}{n}"]} for key in "ab"]} for n in range(factors)]
    return {"type": "object", "allOf": unions}


HARD = {
    "a chain of references": lambda: chain(1000),
    "a chain of objects": lambda: chain(1000, lambda rest: closed({"a": rest}, required=[])),
    "a longer chain of arrays": lambda: chain(20_000, lambda rest: {"items": rest}),
    "diamonds of allOf": lambda: chain(60, lambda rest: {"allOf": [rest, rest | {"minimum": 0}]}),
    "diamonds of anyOf": lambda: chain(60, lambda rest: {"anyOf": [rest, rest | {"minimum": 0}]}),
    "a product of unions": lambda: union_product(30),
    "520 optional properties": lambda: optional_properties(520),
    "12000 optional properties": lambda: optional_properties(12_000),
    "a wide object inside": lambda: closed({"a": optional_properties(3000)}),
    "an ambiguous pattern": lambda: closed({"a": {"type": "string", "pattern": HARD_PATTERN}}),
    "a deep pattern": lambda: closed({"a": {"type": "string", "pattern": "a?" * 20_000}}),
    "a reference to itself": lambda: {"$ref": "#"},
    "a property that is itself": lambda: closed({"a": {"$ref": "#/properties/a"}}),
    "a union that is itself": lambda: {"anyOf": [{"$ref": "#"}, {"$ref": "#"}]},
    "an endless object": lambda: closed({"a": {"$ref": "#"}}),
    "huge counts": lambda: closed({"a": {"type": "array", "minItems": 10**9, "maxItems": 10**12}}),
    "a huge length": lambda: closed({"a": {"type": "string", "minLength": 10**9}}),
    "a long constant": lambda: closed({"a": {"const": "tide " * 60_000}}),
    "long enums that meet": lambda: closed(
        {"a": {"allOf": [{"enum": list(range(start, start + 30_000))} for start in (0, 9)]}}
    ),
    "many anchors": lambda: (
        closed({f"p{n}": {"$ref": f"#a{n}"} for n in range(3000)}, required=[])
        | {"$defs": {f"d{n}": {"$anchor": f"a{n}", "type": "null"} for n in range(3000)}}
    ),
    "many uses of a large enum": lambda: (
        closed({f"p{n}": ref(0) | {"maxLength": 9 + n} for n in range(2000)}, required=[])
        | {"$defs": {"d0": {"enum": [f"v{n}" for n in range(20_000)]}}}
    ),
}


def random_schema(rng, definitions, patterns=PATTERNS):
    """Returns the schema of an object that has about this many `$defs`, and short instances."""

    def scalar():
        low = rng.randint(-1000, 1000)
        return rng.choice(
            [
                {"type": rng.choice(["integer", "number", "boolean", "null"])},
                {"type": ["integer", "null"], "minimum": low},
                {"type": "number", "exclusiveMinimum": low, "maximum": low + rng.randint(1, 99)},
                {"type": "integer", "multipleOf": rng.randint(2, 9)},
                {"type": "string", "maxLength": rng.randint(1, 8)},
                {"type": "string", "pattern": rng.choice(patterns), "maxLength": 12},
                {"enum": [f"v{n}" for n in range(rng.choice([1, 3, 300]))]},
                {"const": rng.choice([low, 0.25, "é\n", None])},
            ]
        )

    def value(number, depth):
        """What is required refers only to later definitions, so that every schema has a value."""
        match rng.randrange(8) if depth else 0:
            case 1 | 2 if number + 1 < definitions:
                return ref(rng.randrange(number + 1, definitions)) | {"description": "A part"}
            case 3:
                return {"type": "array", "items": value(number, depth - 1), "maxItems": 2}
            case 4:
                return {"anyOf": [value(number, depth - 1) for _ in range(rng.randint(1, 4))]}
            case 5:
                return record(number, depth - 1)
            case 6:
                return {"allOf": [INTEGER, {"minimum": rng.randint(0, 9)}, {"maximum": 99}]}
        return scalar()

    def record(number, depth):
        properties = {f"k{n}": value(number, depth) for n in range(rng.randint(1, 3))}
        required = [name for name in properties if rng.random() < 0.6]
        if rng.random() < 0.2:
            properties["any"] = ref(rng.randrange(definitions))
        return closed(properties, required)

    root = closed({f"p{n}": ref(rng.randrange(definitions)) for n in range(rng.randint(1, 4))})
    return root | {"$defs": {f"d{n}": record(n, depth=2) for n in range(definitions)}}
