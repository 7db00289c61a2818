"""The prompts, schemas and tools of `benchmarks.fidelity`."""

import itertools
from collections.abc import Iterator
from typing import Any

from localmla.chat.request import ANY_OBJECT, ChatMessage, GenerationRequest, Tool

TEXT, WHOLE, NUMBER, FLAG = ({"type": t} for t in ("string", "integer", "number", "boolean"))
MAX_TOKENS = 100


def record(optional: str = "", closed: bool = False, **properties: Any) -> dict[str, Any]:
    required = [name for name in properties if name not in optional.split()]
    schema = {"type": "object", "properties": properties, "required": required}
    return {**schema, "additionalProperties": False} if closed else schema


def listing(item: Any, **rules: Any) -> dict[str, Any]:
    return {"type": "array", "items": item, **rules}


def choice(words: str) -> dict[str, Any]:
    return {"type": "string", "enum": words.split()}


PLACE = record(city=TEXT, country=TEXT)
# Each schema, with a question, and the subjects that it is asked about.
ANSWERS: list[tuple[Any, str, str]] = [
    (listing(TEXT), "Give four {}.", "cities in Spain|colours|fruits|rivers in Europe"),
    (listing(TEXT, uniqueItems=True, minItems=2), "Name three {}.", "metals|birds|planets"),
    (listing(WHOLE, maxItems=6), "List the first five {}.", "primes|even numbers|squares"),
    (PLACE, "Where is {}?", "the Louvre|the Colosseum|the Kremlin|Big Ben"),
    (
        record(name=TEXT, age={**WHOLE, "minimum": 0, "maximum": 130}, closed=True),
        "Extract the person: {}.",
        "Zoë is 31|Ali turned 7 today|At 88, Mrs Okafor still swims",
    ),
    (
        record("phone email", name=TEXT, phone=TEXT, email={**TEXT, "format": "email"}),
        "Extract the contact: {}.",
        "Bo, bo@example.com, 555-0100|Ann's mail is ann@example.org|Call Raj on 555-0199",
    ),
    (
        record(sentiment=choice("positive negative neutral"), score={**NUMBER, "minimum": 0}),
        "Rate this review: {}.",
        "I loved it|A waste of money|It arrived on Tuesday",
    ),
    (
        record(title=TEXT, date={**TEXT, "format": "date"}),
        "Extract the event: {}.",
        "Dentist on 3 May 2027|The launch is on 2027-01-15|Ida's party, 9 June 2027",
    ),
    (
        record(code={**TEXT, "pattern": "^[A-Z]{3}$"}, name=TEXT),
        "What is the currency of {}?",
        "Japan|Norway|Brazil",
    ),
    (record(answer=FLAG), "Is it true that {}?", "ice is cold|cats can fly|7 is odd"),
    (
        {**record(person=TEXT, home={"$ref": "#/$defs/place"}), "$defs": {"place": PLACE}},
        "Extract the facts: {}.",
        "Mia lives in Lyon, France|Ken lives in Osaka|Åsa is from Malmö, Sweden",
    ),
    (
        record(items=listing(record("unit", name=TEXT, unit=TEXT, amount=NUMBER))),
        "Make a shopping list of {}.",
        "2 apples|1.5 kg of rice|6 eggs and 1 lemon",
    ),
    (
        record(name=TEXT, nickname={"anyOf": [TEXT, {"type": "null"}]}),
        "Extract the person: {}.",
        "Robert, known as Bob|Eve has no nickname|Margaret (Peggy)",
    ),
    (
        record(file={**TEXT, "format": "path"}, line=WHOLE),
        "Where is the error? {}",
        "src/app.py:12: bad name|Line 40 of /etc/hosts is wrong|main.c:7: missing semicolon",
    ),
    (
        {"type": "object", "additionalProperties": WHOLE},
        "Map each word to its number: {}.",
        "one, two, three|ten, twenty|five, six",
    ),
    (record(translation=TEXT), "Translate 'good morning' into {}.", "Japanese|French|Russian"),
    (record(code=TEXT), "Write one line of Python that {}.", "prints hello|adds a and b"),
    (
        record("year author", True, year=WHOLE, author=TEXT, title=TEXT),
        "Extract the book: {}.",
        "Emma by Jane Austen, 1815|Dune, from 1965|Ulysses by James Joyce",
    ),
    (
        record(latitude={**NUMBER, "minimum": -90, "maximum": 90}, longitude=NUMBER),
        "Give the position of {}.",
        "Sydney|Reykjavik|Lima",
    ),
    (record(words=listing(TEXT)), "Give three synonyms for {}.", "happy|big|quick"),
    (ANY_OBJECT, "Give only the {}.", "capital of Peru|symbol of gold|square of 12"),
]

READ_FILE = {"path": TEXT, "offset": WHOLE, "limit": WHOLE}
READ_QUESTION = "Read the file with path notes.txt, offset 120 and limit 30."
WEATHER = Tool(
    "get_weather",
    "Gets a city's weather.",
    record("unit", unit=choice("celsius fahrenheit"), city=TEXT),
)
CLOCK = Tool("get_time", "Gets the time in a time zone.", record(zone=TEXT))
CALLS: list[tuple[list[Tool], str, str]] = [
    ([WEATHER], "What is the weather in {}?", "Oslo|São Paulo|Austin, in fahrenheit|Kyoto"),
    ([WEATHER, CLOCK], "What is the {}?", "time in Europe/Paris|weather in Lima|time in UTC"),
    (
        [Tool("add", "Adds two numbers.", record(a=NUMBER, b=NUMBER, closed=True))],
        "Use the tool to add {}.",
        "17 and 25|2.5 and 0.25|-4 and 9",
    ),
    (
        [
            Tool(
                "send_email",
                "Sends an email.",
                record("cc", body=TEXT, cc=TEXT, subject=TEXT, to=TEXT),
            )
        ],
        "Send an email to {}.",
        "bo@example.com, subject Lunch, body Join us|ann@example.org, subject Hi, body Hello",
    ),
    (
        [
            Tool(
                "search",
                "Searches the web.",
                record("limit", limit={**WHOLE, "minimum": 1}, query=TEXT),
            )
        ],
        "Search the web for {}.",
        "cheap flights|tide tables, with limit 3|python dataclasses|ferry times, with limit 10",
    ),
    (
        [Tool("convert", "Converts money.", record(target=TEXT, source=TEXT, amount=NUMBER))],
        "Convert {}.",
        "100 USD to EUR|2500 JPY to GBP|9.99 EUR to NOK",
    ),
    (
        [
            Tool(
                "add_tags",
                "Tags a note.",
                record(tags=listing(TEXT, uniqueItems=True), note_id=WHOLE),
            )
        ],
        "Add the tags {}.",
        "work and urgent to note 7|home to note 12|red, green and blue to note 3",
    ),
    (
        [
            Tool(
                "move",
                "Moves the robot.",
                record("speed", speed=NUMBER, to=record(y=WHOLE, x=WHOLE)),
            )
        ],
        "Move the robot to {}.",
        "x 3, y 4|x 10, y 0 at speed 2|x -1, y 8",
    ),
    (
        [Tool("set_light", "Switches a light.", record(on=FLAG, room=choice("kitchen hall")))],
        "Switch the {}.",
        "kitchen light on|hall light off|hall light on",
    ),
    (
        [Tool("run", "Runs a shell command.", record(command={**TEXT, "pattern": "^(?!sudo)"}))],
        "Run the command {}.",
        'ls -la|git status|echo "hi"',
    ),
]


def asking(question: str, **fields: Any) -> GenerationRequest:
    messages = [ChatMessage("user", question)]
    fields |= {"max_tokens": MAX_TOKENS, "sampling": {"temperature": 0}}
    return GenerationRequest(messages=messages, **fields)


def answers() -> Iterator[GenerationRequest]:
    for schema, question, subjects in ANSWERS:
        for subject in subjects.split("|"):
            yield asking(question.format(subject), schema=schema)


def read_file_calls() -> Iterator[GenerationRequest]:
    """One call, with the tool's parameters listed in each order, open to others and closed."""
    for names, closed in itertools.product(itertools.permutations(READ_FILE), (False, True)):
        schema = record("offset limit", closed, **{name: READ_FILE[name] for name in names})
        yield asking(READ_QUESTION, tools=[Tool("read_file", "Reads a file.", schema)])


def calls() -> Iterator[GenerationRequest]:
    choices = itertools.cycle(["auto", "required"])
    for tools, question, subjects in CALLS:
        for subject in subjects.split("|"):
            yield asking(question.format(subject), tools=tools, tool_choice=next(choices))
    yield from read_file_calls()
