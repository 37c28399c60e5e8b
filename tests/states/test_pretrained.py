"""`warm_start` from published folders gives the outputs of `from_pretrained`. It downloads 1.6 GB."""

import pytest
import torch
from safetensors.torch import load_file

import flashckpt
from flashckpt.errors import StateError
from support.states import assert_same, frozen

pytestmark = pytest.mark.libraries

TOKENS = torch.arange(100, 116)[None]
TEXT, SEQUENCES = {"input_ids": TOKENS}, {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
SOUND = torch.linspace(0, 900, 240_000).sin()
SPEECH = {"input_features": SOUND.view(1, 80, 3000), "decoder_input_ids": TOKENS}
BERT = "google-bert/bert-base-uncased"


def published(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])


def fresh(class_name, folder, **options):
    import transformers

    cls = getattr(transformers, class_name)
    return cls(cls.config_class.from_pretrained(folder, **options)).eval()


@pytest.mark.parametrize(
    ("name", "class_name", "inputs", "missing"),
    [
        ("distilbert/distilgpt2", "GPT2LMHeadModel", TEXT, []),
        ("google-t5/t5-small", "T5ForConditionalGeneration", SEQUENCES, []),
        ("openai/whisper-tiny", "WhisperForConditionalGeneration", SPEECH, []),
        (
            "facebook/wav2vec2-base-960h",
            "Wav2Vec2ForCTC",
            {"input_values": SOUND[None, :4000]},
            ["wav2vec2.masked_spec_embed"],
        ),
        (BERT, "BertForMaskedLM", TEXT, []),
        (BERT, "BertModel", TEXT, []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@torch.no_grad()
def test_the_outputs_are_those_of_from_pretrained(name, class_name, inputs, missing):
    model = fresh(class_name, folder := published(name))
    generator = torch.get_rng_state()
    assert flashckpt.warm_start(model, folder).missing == missing
    assert_same(torch.get_rng_state(), generator)
    assert_same(model(**inputs)[0], type(model).from_pretrained(folder)(**inputs)[0])


def test_experts_that_from_pretrained_fuses_are_fused(tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(vocab_size=9, hidden_size=64, intermediate_size=4, num_hidden_layers=1)
    saved, model = (MixtralForCausalLM(config) for _ in range(2))
    saved.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() != model.state_dict().keys()
    assert flashckpt.warm_start(model, tmp_path) == ([], [])
    assert_same(frozen(model), frozen(saved))


@pytest.mark.parametrize(
    ("class_name", "options", "problem"),
    [
        ("BertForSequenceClassification", {}, "not in the checkpoint: .*classifier.weight"),
        ("BertModel", {}, "only in the checkpoint: .*encoder.layer.1"),
        ("BertModel", {"vocab_size": 9}, "word_embeddings.weight: shape"),
    ],
)
def test_a_model_that_the_folder_does_not_fill_is_refused(class_name, options, problem):
    model = fresh(class_name, folder := published(BERT), num_hidden_layers=1, **options)
    before = frozen(model)
    with pytest.raises(StateError, match=problem):
        flashckpt.warm_start(model, folder)
    assert_same(frozen(model), before)
