"""Output schemas as Pydantic generates them, and as Zod 4 and schemars 1 write them, each with a valid result."""

import datetime
import enum
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, RootModel

OPENAI, CLAUDE = "openai", "claude"


@dataclass
class SchemaCase:
    name: str
    source: type[BaseModel] | dict
    result: object
    # What OpenAI's strict mode returns for `result`, if that differs: a wrapped root, or nulls for omitted fields.
    strict_response: dict | None = None
    # The schema modes that can express the schema. For the others it must be in the system prompt.
    native_modes: tuple[str, ...] = (OPENAI, CLAUDE)

    @property
    def schema(self) -> dict:
        return self.source if isinstance(self.source, dict) else self.source.model_json_schema()


class Address(BaseModel):
    """A postal address."""

    city: str


class Priority(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Shipment(BaseModel):
    origin: Address = Field(description="Where it starts")
    destination: Address
    priority: Priority = Field(description="How urgent it is")


class Contact(BaseModel):
    name: str
    nickname: str | None = None
    visit_count: int = 1
    priority: Priority = Priority.LOW


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    breed: str = "unknown"


class Household(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]


class Section(BaseModel):
    title: str
    subsections: list["Section"]


class Comment(BaseModel):
    text: str
    reply: "Comment | None" = Field(None, description="The first reply")


class Thread(BaseModel):
    first: Comment = Field(description="The opening comment")


class Product(BaseModel):
    sku: str = Field(pattern=r"^[A-Z]{3}\d+$", min_length=4, max_length=12)
    price: float = Field(gt=0, le=1000, multiple_of=0.5)
    tags: set[str] = Field(min_length=2, max_length=5)
    released: datetime.date
    page: HttpUrl


class KeywordNames(BaseModel):
    """Its field names are also JSON Schema keywords."""

    type: str
    properties: list[str]
    default: int
    description: str
    ref: str = Field(alias="$ref")


class Marker(BaseModel):
    position: tuple[float, str]


class Inventory(BaseModel):
    counts: dict[str, int]


class Event(BaseModel):
    payload: Any


class OpenRecord(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


CAT, DOG = {"kind": "cat", "lives": 9}, {"kind": "dog"}
PYDANTIC_CASES = [
    SchemaCase(
        "pydantic-ref-with-description",
        Shipment,
        {"origin": {"city": "Oslo"}, "destination": {"city": "Rome"}, "priority": "high"},
    ),
    SchemaCase(
        "pydantic-optional-fields",
        Contact,
        {"name": "Maria", "nickname": None},
        {"name": "Maria", "nickname": None, "visit_count": None, "priority": None},
    ),
    SchemaCase("pydantic-discriminated-union", Household, {"pets": [CAT, DOG]}, {"pets": [CAT, DOG | {"breed": None}]}),
    SchemaCase("pydantic-root-union", RootModel[Cat | Dog], DOG, {"value": DOG | {"breed": None}}),
    SchemaCase("pydantic-root-list", RootModel[list[Cat]], [CAT], {"value": [CAT]}),
    SchemaCase("pydantic-root-enum", RootModel[Priority], "low", {"value": "low"}),
    SchemaCase(
        "pydantic-root-recursion",
        Section,
        {"title": "1", "subsections": [{"title": "1.1", "subsections": []}]},
        native_modes=(OPENAI,),
    ),
    SchemaCase(
        "pydantic-nested-recursion",
        Thread,
        {"first": {"text": "Hello", "reply": {"text": "Hi", "reply": None}}},
        native_modes=(OPENAI,),
    ),
    SchemaCase(
        "pydantic-constraints",
        Product,
        {"sku": "ABC1", "price": 9.5, "tags": ["a", "b"], "released": "2027-01-08", "page": "https://example.com/"},
    ),
    SchemaCase(
        "pydantic-keyword-names",
        KeywordNames,
        {"type": "house", "properties": ["large"], "default": 1, "description": "A house", "$ref": "h1"},
    ),
    SchemaCase("pydantic-tuple", Marker, {"position": [1.5, "north"]}, native_modes=()),
    SchemaCase("pydantic-map", Inventory, {"counts": {"chairs": 12}}, native_modes=()),
    SchemaCase("pydantic-any", Event, {"payload": [1, {"a": None}]}, native_modes=()),
    SchemaCase("pydantic-open-object", OpenRecord, {"name": "Maria", "age": 30}, native_modes=()),
]

DRAFT_2020 = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
STRING, NUMBER = {"type": "string"}, {"type": "number"}
CLOSED = {"additionalProperties": False}


def build_object(optional: tuple[str, ...] = (), **properties: dict | bool) -> dict:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def build_variant(tag: str, **properties: dict) -> dict:
    return build_object(kind={"type": "string", "const": tag}, **properties)


ZOD_EMAIL_PATTERN = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD_CASES = [
    # z.object({ email: z.email(), age: z.int().min(0), nickname: z.string().optional(), note: z.string().nullable() })
    SchemaCase(
        "zod-object",
        DRAFT_2020
        | build_object(
            optional=("nickname",),
            email={"type": "string", "format": "email", "pattern": ZOD_EMAIL_PATTERN},
            age={"type": "integer", "minimum": 0, "maximum": 9007199254740991},
            nickname=STRING,
            note={"anyOf": [STRING, {"type": "null"}]},
        )
        | CLOSED,
        {"email": "maria@example.com", "age": 30, "note": None},
        {"email": "maria@example.com", "age": 30, "nickname": None, "note": None},
    ),
    # z.discriminatedUnion("kind", [Cat, Dog])
    SchemaCase(
        "zod-root-union",
        DRAFT_2020 | {"oneOf": [build_variant("cat", lives=NUMBER) | CLOSED, build_variant("dog") | CLOSED]},
        CAT,
        {"value": CAT},
    ),
    # z.intersection(Named, Aged), with { io: "input" }
    SchemaCase(
        "zod-intersection",
        DRAFT_2020 | {"allOf": [build_object(name=STRING), build_object(age=NUMBER)]},
        {"name": "Maria", "age": 30},
    ),
    # z.object({ home: Address.describe("Where they live") }), with { target: "draft-7" }
    SchemaCase(
        "zod-draft-7-definitions",
        DRAFT_7
        | build_object(home={"description": "Where they live", "allOf": [{"$ref": "#/definitions/Address"}]})
        | CLOSED
        | {"definitions": {"Address": build_object(city=STRING) | CLOSED}},
        {"home": {"city": "Oslo"}},
    ),
    # z.object({ name: z.string(), get children() { return z.array(Category) } })
    SchemaCase(
        "zod-root-recursion",
        DRAFT_2020 | build_object(name=STRING, children={"type": "array", "items": {"$ref": "#"}}) | CLOSED,
        {"name": "a", "children": [{"name": "b", "children": []}]},
        native_modes=(OPENAI,),
    ),
    # z.array(z.union([z.string(), z.lazy(() => Nested)])). After wrapping, `#` must still refer to the array.
    SchemaCase(
        "zod-recursive-root-list",
        DRAFT_2020 | {"type": "array", "items": {"anyOf": [STRING, {"$ref": "#"}]}},
        ["a", ["b"]],
        {"value": ["a", ["b"]]},
        native_modes=(OPENAI,),
    ),
    # z.record(z.string(), z.number())
    SchemaCase(
        "zod-record",
        DRAFT_2020 | {"type": "object", "propertyNames": STRING, "additionalProperties": NUMBER},
        {"chairs": 12},
        native_modes=(),
    ),
    # z.tuple([z.number(), z.string()])
    SchemaCase(
        "zod-tuple", DRAFT_2020 | {"type": "array", "prefixItems": [NUMBER, STRING]}, [1.5, "north"], native_modes=()
    ),
]

UINT32 = {"type": "integer", "format": "uint32", "minimum": 0}
SCHEMARS_CASES = [
    # struct Order { quantity: u32, weight: f64, note: Option<String>, address: Option<Address> }
    SchemaCase(
        "schemars-options",
        DRAFT_2020
        | {"title": "Order", "$defs": {"Address": build_object(city=STRING)}}
        | build_object(
            optional=("note", "address"),
            quantity=UINT32,
            weight={"type": "number", "format": "double"},
            note={"type": ["string", "null"]},
            address={"description": "Where to send it", "anyOf": [{"$ref": "#/$defs/Address"}, {"type": "null"}]},
        ),
        {"quantity": 12, "weight": 1.5, "note": None, "address": None},
    ),
    # enum Shape { Point, Circle { radius: u32 } }, with a doc comment on `Point`
    SchemaCase(
        "schemars-externally-tagged-enum",
        DRAFT_2020
        | {
            "title": "Shape",
            "oneOf": [
                {"description": "It has no size.", "type": "string", "const": "Point"},
                build_object(Circle=build_object(radius=UINT32)) | CLOSED,
            ],
        },
        {"Circle": {"radius": 2}},
        {"value": {"Circle": {"radius": 2}}},
    ),
    # #[serde(tag = "kind")] enum Pet { Cat(Cat), Dog }. The newtype variant has `$ref` beside `properties`.
    SchemaCase(
        "schemars-internally-tagged-enum",
        DRAFT_2020
        | {
            "title": "Pet",
            "oneOf": [build_variant("cat") | {"$ref": "#/$defs/Cat"}, build_variant("dog")],
            "$defs": {"Cat": build_object(lives=UINT32)},
        },
        CAT,
        {"value": CAT},
    ),
    # struct Named { name: String, #[serde(flatten)] pet: Pet }, which has `oneOf` beside `properties`
    SchemaCase(
        "schemars-flattened-enum",
        DRAFT_2020
        | {"title": "Named", "oneOf": [build_variant("cat", lives=UINT32), build_variant("dog")]}
        | build_object(name=STRING),
        CAT | {"name": "Tom"},
        {"value": CAT | {"name": "Tom"}},
    ),
    # struct Inventory { counts: BTreeMap<String, u32> }
    SchemaCase(
        "schemars-map",
        DRAFT_2020 | {"title": "Inventory"} | build_object(counts={"type": "object", "additionalProperties": UINT32}),
        {"counts": {"chairs": 12}},
        native_modes=(),
    ),
    # struct Event { payload: serde_json::Value }
    SchemaCase(
        "schemars-any", DRAFT_2020 | {"title": "Event"} | build_object(payload=True), {"payload": [1]}, native_modes=()
    ),
]

CASES = [*PYDANTIC_CASES, *ZOD_CASES, *SCHEMARS_CASES]
