"""Model-written JSON schemas that between them use what llguidance enforces."""


def record(*optional, **properties):
    return {"type": "object", "properties": properties, "required": [key for key in properties if key not in optional]}


def of(kind, **keywords):
    return {"type": kind, **keywords}


WORDS, SHORT, FLAG = of("string"), of("string", maxLength=24), of("boolean")
ADDRESS = record(street=SHORT, town=SHORT, postcode=of("string", pattern="^[0-9]{5}$"))

SCHEMAS = {
    "a person": record(name=WORDS, age=of("integer", minimum=0, maximum=120), employed=FLAG),
    "a film review": record(title=SHORT, stars=of("number", minimum=0.5, maximum=5, multipleOf=0.5), verdict=WORDS),
    "a feeling": {"enum": ["happy", "sad", None, 3]},
    "three colours": of("array", items=SHORT, minItems=3, maxItems=3),
    "a point on a map": of(
        "array",
        prefixItems=[of("number", minimum=-90, maximum=90), of("number", minimum=-180, maximum=180)],
        items=False,
        minItems=2,
    ),
    "a meeting": record(day=of("string", format="date"), starts=of("string", format="time"), room=SHORT),
    "a user account": record(id=of("string", format="uuid"), host=of("string", format="ipv4"), admin=FLAG),
    "a product code": of("string", pattern="^[A-Z]{3}-[0-9]{2,4}$"),
    "an order": record(
        "note",
        lines=of("array", items=record(item=SHORT, count=of("integer", exclusiveMinimum=0, maximum=99)), maxItems=3),
        note=WORDS,
    ),
    "a parcel": record(sender={"$ref": "#/$defs/address"}, receiver={"$ref": "#/$defs/address"})
    | {"$defs": {"address": ADDRESS}},
    "a short chain of command": record(name=SHORT, boss={"anyOf": [{"$ref": "#"}, of("null")]}),
    "a pet": {
        "oneOf": [record(kind={"const": "cat"}, indoor=FLAG), record(kind={"const": "fish"}, water={"enum": ["salt"]})]
    },
    "a phone number, if known": record(phone=of(["string", "null"], minLength=7, maxLength=12)),
    "marks in two subjects": of("object", additionalProperties=of("integer", minimum=1, maximum=6), maxProperties=2),
    "a year of a leap day": of("integer", minimum=1904, maximum=2096, multipleOf=4),
    "a dish in two languages": record(**{"français": SHORT, "日本語": SHORT, 'say "it"': FLAG}),
    "a small grid": of(
        "array", items=of("array", items={"enum": [0, 1]}, minItems=2, maxItems=2), minItems=2, maxItems=3
    ),
    "a named thing with a weight": {
        "allOf": [record(name=SHORT), record(grams=of("integer", minimum=1, maximum=9000))],
        "maxProperties": 2,
    },
    "a thermostat's settings": record(
        "night", "eco", day=of("number", exclusiveMinimum=15, exclusiveMaximum=25), night=of("integer"), eco=FLAG
    ),
    "a short answer with its steps": record(steps=of("array", items=WORDS, minItems=1, maxItems=3), answer=SHORT),
}
