"""Other people's tools, run against our own server. Neither is among the `dev` packages.

python -m benchmarks.serving_checks fuzz MODEL [flags of schemathesis, which it needs]
python -m benchmarks.serving_checks lm-eval FOLDER   # needs lm_eval[api]; transformers reads FOLDER

`fuzz` reaches an embedder and a reranker too, if one of each is installed.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.support.serving import serving

CAPITALS = dict(
    pair.split(":")
    for pair in """France:Paris Japan:Tokyo Kenya:Nairobi Peru:Lima Norway:Oslo Canada:Ottawa
    Egypt:Cairo Turkey:Ankara Vietnam:Hanoi Ghana:Accra Latvia:Riga Australia:Canberra
    Bhutan:Thimphu Eritrea:Asmara Suriname:Paramaribo Moldova:Chișinău Togo:Lomé Laos:Vientiane
    Malawi:Lilongwe Tajikistan:Dushanbe""".split()  # noqa: SIM905
)


def fuzz(model: str, scratch: Path, *further: str) -> None:
    """The second pass draws only valid requests, more of which reach the model."""
    from localmla.server.app import make_app

    schema = make_app(None).openapi()
    for shape in schema["components"]["schemas"].values():
        fields = shape.get("properties", {})
        name = "max_output_tokens" if "max_output_tokens" in fields else "max_tokens"
        if name in fields:  # so that replies are short
            fields[name] = {"type": "integer", "minimum": 0, "maximum": 12}
            shape["required"] = list({*shape.get("required", ()), name})
        fields.pop("max_completion_tokens", None)
        fields.pop("keep_alive", None)  # or most of the time would go into loading
        if "truncate" in fields:  # with no name, a request goes to the one model of its kind
            del fields["model"]
    (scratch / "openapi.json").write_text(json.dumps(schema))
    with serving(model, "--alias", "*", "--context", 2048, "--threads", 1) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json"]
        command += ["--url", server.url, "--checks", "not_a_server_error", "--seed", "0"]
        command += ["--max-examples", "150", "--request-timeout", "120"]
        command += ["--suppress-health-check", "all"]
        passes = (["--mode", "all"], ["--mode", "positive", "--phases", "fuzzing"])
        statuses = [subprocess.call([*command, *flags, *further], cwd=scratch) for flags in passes]
        counts = {name: n for name, n in server.metrics().items() if name.startswith("requests")}
        print(*(f"{name} {count:.0f}" for name, count in sorted(counts.items())), sep="\n")
        if any(statuses) or "Traceback" in server.log.read_text():
            raise SystemExit(server.log.read_text().partition("Traceback")[2][:5000] or 1)


def questions() -> list[dict[str, Any]]:
    dice, found = random.Random(0), []
    answers = {f"The capital of {country} is": city for country, city in CAPITALS.items()}
    for question, city in answers.items():
        found.append((question, city, dice.sample(sorted(set(answers.values()) - {city}), 3)))
    for _ in range(40):
        a, b = dice.randrange(12, 99), dice.randrange(3, 30)
        found.append((f"{a} times {b} equals", a * b, [a * b + d for d in (-10, 10, 20)]))
    return [{"question": q, "choices": list(map(str, [a, *wrong]))} for q, a, wrong in found]


def lm_eval(folder: str, scratch: Path) -> None:
    from lm_eval import simple_evaluate

    (data := scratch / "questions.json").write_text(json.dumps(questions()))
    task = {
        "task": "capitals_and_products",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(scratch)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }

    def scores(backend: str, **settings: Any) -> list[float]:
        outcome = simple_evaluate(backend, settings, [dict(task)], batch_size=8, device="cpu")
        [result], [samples] = outcome["results"].values(), outcome["samples"].values()
        print(f"{backend}: accuracy {result['acc,none']:.3f} ± {result['acc_stderr,none']:.3f}")
        return [score for sample in samples for score, _ in sample["filtered_resps"]]

    with serving(folder, "--context", 2048) as server:
        ours = scores("local-completions", model=folder, base_url=f"{server.url}/v1/completions")
    theirs = scores("hf", pretrained=folder, dtype="float32")
    gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    print(f"{len(gaps)} scores differ by {sum(gaps) / len(gaps):.3f}, at most {max(gaps):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"fuzz": fuzz, "lm-eval": lm_eval}[sys.argv[1]](sys.argv[2], Path(folder), *sys.argv[3:])
