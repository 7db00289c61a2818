"""GPTQ, the text that it runs on, and `--calibrate`."""

import datetime
import json
import statistics
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from localmla.chat import template
from localmla.chat.encoder import Encoder
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.settings import Settings
from localmla.engine.planning.budget import Budget
from localmla.errors import InputError, ResourceError
from localmla.formats.format import Format
from localmla.quant import calibration, corpus, own_text
from localmla.quant.corpus import read_documents
from localmla.quant.gptq import RESIDUAL_DAMPING, Moments, round_balanced, round_with_feedback
from localmla.quant.passages import PASSAGE_TOKENS, read_passages
from localmla.quant.recipe import Recipe, Rule
from localmla.quant.rounding import quantize
from localmla.reporting import Reporter
from localmla.sizes import GIB
from tests.support import tiny
from tests.support.cli import localmla_here
from tests.support.compare import error
from tests.support.published import SHAPES

CPU, BOS = torch.device("cpu"), 256
TEXT = "".join(
    f"Line {n}: the ferry leaves at {n * 7 % 24} and takes {n} minutes.\n" for n in range(40)
)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def evidence_of(inputs):
    moments = Moments(inputs.shape[1], RESIDUAL_DAMPING, CPU)
    for part in inputs.split(1000):
        moments.add(part)
    return moments.evidence()


def correlated(tokens, columns=384):
    mixing = torch.randn(24, columns, generator=torch.Generator().manual_seed(columns))
    return torch.randn(tokens, 24) @ mixing + torch.randn(tokens, columns)


@pytest.mark.parametrize("group", [32, 64, 128])
def test_feedback_lowers_the_error_on_unseen_inputs(group):
    weights, format, unseen = torch.randn(2, 48, 384), Format("int4", group), correlated(500)
    evidence = torch.stack([evidence_of(correlated(3000)), evidence_of(correlated(3000).flip(1))])
    rounded = round_with_feedback(weights, evidence, format)
    for own, matrix, inputs in zip(weights, rounded, (unseen, unseen.flip(1)), strict=True):
        errors = [
            error(inputs @ m.expand().T, inputs @ own.T) for m in (matrix, quantize(own, format))
        ]
        assert matrix.format == format and errors[0] < 0.7 * errors[1]


def test_few_tokens_lead_smoothly_to_the_data_free_result():
    weights, format, inputs = torch.randn(48, 384), Format("int4", 32), correlated(2000)
    weights[3], weights[:, 32:64], weights[5, 70] = 0, 0, 30
    evidence = torch.stack([evidence_of(inputs[:count]) for count in (0, 1, 10, 100, 2000)])
    rounded = round_with_feedback(weights.expand(5, -1, -1), evidence, format)
    distances = [error(m.expand(), quantize(weights, format).expand()) for m in rounded]
    assert distances[0] == 0 and distances == sorted(set(distances))
    assert error(rounded[1].expand(), weights) < 1.05 * error(rounded[0].expand(), weights)


def test_balancing_lowers_the_error_where_columns_differ_in_their_inputs():
    weights, format, sizes = torch.randn(96, 128), Format("int4", 32), torch.randn(128).exp()
    weights[:, 9] = 0
    seen, unseen = torch.randn(2, 2000, 128) * sizes
    [plain] = round_with_feedback(weights[None], evidence_of(seen)[None], format)
    [matrix], factors = round_balanced(weights[None].clone(), evidence_of(seen)[None], format)
    before, after = (
        error(unseen @ w.T, unseen @ weights.T) for w in (plain.expand(), matrix.expand() / factors)
    )
    assert after < 0.9 * before


def test_inputs_that_overflow_are_no_evidence():
    inputs = correlated(100)
    inputs[7, 300] = 1e30
    assert not evidence_of(inputs).any()


def test_a_column_with_a_huge_weight_is_rounded_more_finely_without_data():
    weights, format = torch.randn(512, 64), Format("int4", 32)
    weights[0, 5] = 40
    rounded = quantize(weights, format).expand()
    assert error(rounded[1:, 5], weights[1:, 5]) < 0.6 * error(rounded[1:, 40], weights[1:, 40])


def calibrated(folder, recipe, data):
    checkpoint = Checkpoint(folder)
    formats = {e: recipe.format(checkpoint.architecture, e) for e in checkpoint.inventory}
    results = dict(calibration.calibrate(checkpoint, formats, data, Reporter()))
    assert 0.05 < statistics.median(result.error for result in results.values()) < 0.15
    return formats, {entry: result.matrix for entry, result in results.items()}


@pytest.mark.parametrize(
    "shape", ["glm-4.7-flash", "granite", "minicpm3", "glm-4.5-air", "qwen3-8b"]
)
def test_each_matrix_is_fitted_to_its_own_inputs(shape, tmp_path, text, monkeypatch):
    """transformers says what each matrix multiplies."""
    model = tiny.write_model(
        tmp_path,
        tiny.tiny(shape, num_hidden_layers=2, kv_lora_rank=64, q_lora_rank=64)
        if shape != "granite"
        else tiny.tiny(shape),
        torch.bfloat16,
    )
    tiny.write_tokenizer(tmp_path)
    monkeypatch.setitem(calibration._WORKING_BYTES, "cpu", 2**19)  # experts in several batches
    recipe = Recipe(rules=(Rule("int4", roles=("attention", "mlp", "expert")),))
    formats, matrices = calibrated(tmp_path, recipe, text)
    assert matrices.keys() == {entry for entry, f in formats.items() if f.element == "int4"}
    inputs, checkpoint = {}, Checkpoint(tmp_path)
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, given, name=name: inputs.update({name: given}))
    tiny.logits_of(model, Encoder(tmp_path).encode(TEXT[700:1200]))

    fitted = {entry.name: matrix for entry, matrix in matrices.items()}

    def output_error(entry, by_name):
        matrix = by_name[entry.name]
        x, weights = inputs[entry.name][0].flatten(0, -2), checkpoint.matrix(entry).expand()
        wanted, mlp = x @ weights.T, entry.name.removesuffix("down_proj")
        if mlp != entry.name:  # a down reads what the rounded gate and up make
            x = inputs[f"{mlp}up_proj"][0].flatten(0, -2)
            gate, up = (x @ by_name[f"{mlp}{side}_proj"].expand().T for side in ("gate", "up"))
            x = torch.nn.functional.silu(gate) * up
        return error(x @ matrix.expand().T, wanted)

    # The rows of an up matrix are scaled to suit its down, so it is judged with that.
    seen = [e for e in matrices if e.name in inputs and not e.name.endswith("up_proj")]
    plain = {e.name: quantize(checkpoint.matrix(e).codes, formats[e]) for e in matrices}
    ratios = {e.name: output_error(e, fitted) / output_error(e, plain) for e in seen}
    assert len(ratios) >= 8 and max(ratios.values()) < 1, ratios


def test_rows_of_up_keep_their_size_where_the_activation_clamps_them(tmp_path, text):
    tiny.write_model(tmp_path, tiny.tiny("gpt-oss-20b", num_hidden_layers=2), torch.bfloat16)
    tiny.write_tokenizer(tmp_path)
    checkpoint, (_, matrices) = Checkpoint(tmp_path), calibrated(tmp_path, Recipe(), text)
    up = checkpoint.inventory.expert(0, 0).up
    rounded, original = matrices[up].expand(), checkpoint.matrix(up).expand()
    assert (rounded.norm(dim=1) / original.norm(dim=1) - 1).abs().max() < 0.06


def test_calibrating_lowers_the_divergence_and_repeats_exactly(tiny_original, text, tmp_path):
    def made(name, *flags):
        localmla_here("quantize", tiny_original, "--out", tmp_path / name, *flags, "--json").json()
        return b"".join(p.read_bytes() for p in sorted((tmp_path / name).glob("*.safetensors")))

    def divergence(name):
        flags = "--against", tiny_original, "--text", unseen, "--json"
        return localmla_here("eval", tmp_path / name, *flags).json()["kl_mean"]

    (unseen := tmp_path / "unseen.txt").write_text(TEXT.replace("1", "5").replace("2", "8") * 2)
    flags = "--calibrate", "--calibration-data", text
    assert made("first", *flags) == made("second", *flags) != made("plain", "--no-calibrate")
    assert divergence("first") < 0.9 * divergence("plain")
    assert not any(b"ferry" in path.read_bytes() for path in (tmp_path / "first").iterdir())


@pytest.mark.parametrize("has_template", [True, False])
def test_the_model_writes_the_same_text_each_time(tiny_chat, has_template, tmp_path, monkeypatch):
    if not has_template:
        tiny.change_json(tiny_chat / "tokenizer_config.json", chat_template=None)
    monkeypatch.setattr(own_text, "_PASSAGE_TOKENS", 48)
    checkpoint, encoder = Checkpoint(tiny_chat), Encoder(tiny_chat)
    passages = own_text.write_passages(checkpoint, encoder, 130 * 48, CPU, Reporter())
    assert len(set(map(tuple, passages))) > 120 and {len(p) for p in passages} == {48}
    assert all(passage[0] == BOS != passage[1] for passage in passages)
    assert any(passage[1] == BOS + 1 for passage in passages) == has_template
    monkeypatch.setenv("LOCALMLA_HOME", str(tmp_path / "elsewhere"))
    assert own_text.write_passages(checkpoint, encoder, 130 * 48, CPU, Reporter()) == passages


def test_calibrate_needs_no_file(tiny_original, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "token_budget", lambda _: 1024)
    for name, flags in {"plain": ["--no-calibrate"], "own": ["--calibrate"]}.items():
        localmla_here("quantize", tiny_original, "--out", tmp_path / name, *flags, "--json").json()
    plain, own = Checkpoint(tmp_path / "plain"), Checkpoint(tmp_path / "own")
    changed = {
        e.role for e in own.inventory if not own.matrix(e).codes.equal(plain.matrix(e).codes)
    }
    assert changed == {"expert"}


def test_v2_lite_can_write_in_8_gib_of_vram_and_12_of_ram(monkeypatch):
    architecture = parse_architecture(Settings(SHAPES["v2-lite"], "v2-lite"))
    source = own_text.Rounded(
        SimpleNamespace(
            architecture=architecture, vector=None, format=lambda _: Format("bfloat16")
        ),
        Recipe(),
        CPU,
    )
    for budget in (Budget(7 * GIB, int(10.8 * GIB)), Budget(None, int(10.8 * GIB))):
        monkeypatch.setattr(Budget, "of", lambda _, budget=budget: budget)
        assert own_text._options(source, 256, CPU).max_sequences >= 32
    monkeypatch.setattr(Budget, "of", lambda _: Budget(None, 6 * GIB))
    with pytest.raises(ResourceError, match="--calibration-data"):
        own_text._options(source, 256, CPU)


def passages_of(folder, path, most=10**6):
    return read_passages(path, Encoder(folder), Checkpoint(folder).architecture, most)


def test_every_passage_starts_with_one_bos(tiny_original, tmp_path):
    records = [{"text": "<s>" + TEXT}, {"messages": CHAT}, {"text": ""}]
    (path := tmp_path / "mixed").write_text("\n".join(map(json.dumps, records)))
    passages = passages_of(tiny_original, path)
    assert all(p[0] == BOS and BOS not in p[1:] and len(p) <= PASSAGE_TOKENS for p in passages)
    decoded = "".join(Encoder(tiny_original).tokenizer.decode(p[1:]) for p in passages)
    chat = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    assert decoded in ("<s>" + TEXT + chat, chat + "<s>" + TEXT)


def test_a_long_text_is_sampled_from_all_over(tiny_original, tmp_path):
    (path := tmp_path / "long.txt").write_text("".join(letter * 50_000 for letter in "abcd"))
    passages = passages_of(tiny_original, path, 100_000)
    assert sum(map(len, passages)) == 100_000 and len({p[1] for p in passages}) == 4


def test_a_template_that_tells_the_date_gives_the_same_tokens_each_day(tiny_chat, monkeypatch):
    (tiny_chat / "chat_template.jinja").write_text("{{ strftime_now('%F') }}" + tiny.TEMPLATE)
    (path := tiny_chat / "chat.jsonl").write_text(json.dumps({"messages": CHAT}))
    today = passages_of(tiny_chat, path)
    monkeypatch.setattr(template, "_now", datetime.date(2040, 2, 3).strftime)
    assert passages_of(tiny_chat, path) == today


@given(
    texts=st.lists(st.text(st.characters(codec="utf-8")).filter(str.strip), min_size=1, max_size=4),
    ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    bom=st.sampled_from(["", "\ufeff"]),
    name=st.sampled_from(["a.jsonl", "A.JSONL", "a.txt"]),
    escaped=st.booleans(),
)
def test_json_lines_read_the_same_however_saved(
    tmp_path_factory, texts, ending, bom, name, escaped
):
    lines = (json.dumps({"id": 1, "text": text}, ensure_ascii=escaped) for text in texts)
    (path := tmp_path_factory.getbasetemp() / name).write_bytes((bom + ending.join(lines)).encode())
    assert read_documents(path) == texts


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \r\n", "holds no text"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b"x" * 2**18, "is over"),
        ("a.txt", b'{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ("a.json", b'[{"text": "a"}]', "one object a line"),
        ("a.jsonl", b'{"prompt": "a"}', 'no "text"'),
        ("a.jsonl", b'{"text": "\\ud800"}', "not valid Unicode"),
        ("a.jsonl", b'\n{"messages": [{"role": "user"}]}', "line 2: Message 1"),
        ("a.jsonl", b"[" * 100_000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(name, content, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_FILE_BYTES", 2**17)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_documents(tmp_path / name)
