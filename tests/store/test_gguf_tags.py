import pytest
from hypothesis import given
from hypothesis import strategies as st

from localmla.store.addresses import without_address
from localmla.store.gguf_tags import is_tag, tagged_models, with_tag
from localmla.store.home import Slot


@pytest.mark.parametrize(
    ("file", "tag"),
    [
        ("Qwen3-30B-A3B-Q4_K_M.gguf", "Q4_K_M"),
        ("Qwen3-30B-A3B-UD-TQ1_0.gguf", "UD-TQ1_0"),
        ("mixtral-8x7b-v0.1.q2_k.GGUF", "Q2_K"),
        ("Moonlight.i1-IQ3_XXS.gguf", "IQ3_XXS"),
        ("GLM-4.7-Flash-MXFP4_MOE.gguf", "MXFP4_MOE"),
        ("Q6_K/model-00002-of-00009.gguf", "Q6_K"),
        ("Qwen3-BF16-merge-Q8_0.gguf", "Q8_0"),
        ("Llama-3-8B-imatrix-IQ4_XS.gguf", "IQ4_XS"),
        ("QwQ32 (final).gguf", "qwq32-final.gguf"),
        ("int4.gguf", "int4.gguf"),
        ("mmproj-Qwen3-Q8_0.gguf", None),
        ("Qwen3.imatrix.gguf", None),
        ("Qwen3-BF16-imatrix.gguf", None),
        ("mtp-Qwen3-Q8_0.gguf", None),
        ("Qwen3-Q8_0.gguf.part", None),
    ],
)
def test_the_tags_of_files_as_publishers_name_them(file, tag):
    assert [model.tag for model in tagged_models([file])] == [tag] * bool(tag)


def test_a_tag_that_a_file_has_exactly_wins():
    models = tagged_models(["a-UD-IQ3_XXS.gguf", "a-IQ3_XXS.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf"])
    assert [model.file for model in with_tag(models, "iq3_xxs")] == ["a-IQ3_XXS.gguf"]
    assert [model.tag for model in with_tag(models, "Q8_0")] == ["a-q8_0.gguf", "b-q8_0.gguf"]


_WORDS = ["a", "A", "/", "-", ".", "_", "Q4_K_M", "UD-", "F16", "é", " ", "source", "x" * 60]
_PATHS = st.lists(st.sampled_from([*_WORDS, "-00001-of-00002"]), max_size=6).map("".join)


@given(st.lists(_PATHS.map("{}.gguf".format), max_size=8))
def test_each_tag_means_one_model_and_can_name_a_folder(paths):
    models = tagged_models(paths)
    for model in models:
        tag = model.tag.lower()
        assert with_tag(models, tag) == [model] and is_tag(tag)
        assert Slot("a/b").in_scheme(tag).scheme == tag


@pytest.mark.parametrize(
    "text", ["hf.co/datasets/a/b", "hf.co/a/b/tree/v2", "nothf.co/a/b", "hf.co/a/b/blob/main/x.md"]
)
def test_an_address_of_anything_else_is_no_model(text):
    assert without_address(text) == text
