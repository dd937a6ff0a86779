"""`workload=hf` measures the model that was saved, or says that it does not."""

import json
from typing import get_args, get_type_hints

import pytest
import torch
import transformers as t
from safetensors.torch import save_file

import orchestrator
from orchestrator import OrchestratorError, Workload
from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.model.materialize import Materializer
from orchestrator.workloads import hf
from orchestrator.workloads.hf_tasks import TASKS

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = {**LAYERS, "intermediate_size": 32}
TEXT = {**WIDE, "vocab_size": 64}
IMAGE = {**WIDE, "image_size": 16, "patch_size": 8}
BOTH_SIDES = {"vocab_size": 8, "d_model": 16} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
MARKS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
SPEECH = {**BOTH_SIDES, **MARKS, "max_source_positions": 6, "max_target_positions": 8}
MANY_LABELS = {"num_labels": 3, "problem_type": "multi_label_classification"}
SAVED = {
    "sentiment": (t.DistilBertForSequenceClassification, {**LAYERS, "hidden_dim": 32}),
    "reranker": (t.BertForSequenceClassification, {**TEXT, "num_labels": 1}),
    "tags": (t.BertForSequenceClassification, TEXT | MANY_LABELS),
    "scores": (
        t.BertForSequenceClassification,
        TEXT | MANY_LABELS | {"problem_type": "regression"},
    ),
    "entailment": (t.BartForSequenceClassification, BOTH_SIDES),
    "reward": (t.LlamaForSequenceClassification, {**TEXT, "num_labels": 1, "pad_token_id": 0}),
    "entities": (t.BertForTokenClassification, {**TEXT, "num_labels": 9}),
    "answers": (t.BertForQuestionAnswering, TEXT),
    "whisper": (t.WhisperForConditionalGeneration, SPEECH),
    "decoder": (t.BertLMHeadModel, {**TEXT, "is_decoder": True}),
    "tagged images": (t.ViTForImageClassification, IMAGE | MANY_LABELS),
    "one of two classes": (t.DeiTForImageClassification, IMAGE),
}


def saved(folder, kind, sizes):
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes))
    model.save_pretrained(folder)
    return model


def built(folder, task="auto", seq_len=8):
    return hf.build(str(folder), True, task, seq_len, None, {})


@pytest.mark.filterwarnings("error:Using a target size")
@pytest.mark.parametrize("name", SAVED)
def test_a_checkpoint_is_trained_as_the_model_that_was_saved(tmp_path, name):
    theirs, workload = saved(tmp_path, *SAVED[name]), built(tmp_path)
    assert (type(workload.model), list(workload.notes)) == (type(theirs), [])
    batch = workload.batch(3, torch.Generator().manual_seed(0))
    loss = workload.loss(workload.model.eval(), batch)
    assert loss.item() == pytest.approx(theirs.eval()(**batch).loss.item(), rel=1e-5)
    loss.backward()
    trained = [p for p in workload.model.parameters() if p.requires_grad]
    assert all(p.grad is not None and p.grad.isfinite().all() for p in trained)


@pytest.mark.parametrize("kind", [t.BertModel, t.BertForMultipleChoice, t.BertForPreTraining])
def test_another_head_than_the_saved_one_is_named_unless_it_was_asked_for(tmp_path, kind):
    saved(tmp_path, kind, TEXT)
    workload = built(tmp_path)
    (note,) = workload.notes
    assert type(workload.model) is t.BertForMaskedLM
    assert f"saved as {kind.__name__}, but the figures are for BertForMaskedLM" in note
    assert "text-classification" in note
    assert not built(tmp_path, "masked-lm").notes


def test_a_task_that_is_asked_for_replaces_the_saved_one(tmp_path):
    saved(tmp_path, *SAVED["entities"])
    assert type(built(tmp_path, "masked-lm").model) is t.BertForMaskedLM
    with pytest.raises(OrchestratorError, match="task=speech-seq2seq does not fit bert"):
        built(tmp_path, "speech-seq2seq")


def test_a_transcript_longer_than_whisper_takes_is_invalid(tmp_path):
    saved(tmp_path, *SAVED["whisper"])
    with pytest.raises(InvalidTrial, match="seq_len=9, but the model has 8 positions"):
        built(tmp_path, seq_len=9)


T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}


def save_as_flan_t5(folder, *, head_differs=True):
    """Its config unties the head, and its file has the embedding under each of its names."""
    model = saved(folder, t.T5ForConditionalGeneration, T5 | {"decoder_start_token_id": 0})
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    if head_differs:
        weights["lm_head.weight"].normal_()
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return t.T5ForConditionalGeneration.from_pretrained(folder)


@pytest.mark.parametrize("head_differs", [True, False])
def test_on_meta_weights_are_tied_as_from_pretrained_ties_them(tmp_path, head_differs):
    theirs = save_as_flan_t5(tmp_path, head_differs=head_differs)
    assert (theirs.lm_head.weight is theirs.shared.weight) is not head_differs
    workload = hf.build(str(tmp_path), True, "auto", 8, None, {}, meta=True)
    model = workload.model
    Materializer(model, workload.init, 0, torch.device("cpu")).fill(model.modules())
    expected = dict(theirs.named_parameters())
    torch.testing.assert_close(dict(model.named_parameters()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("meta", [False, True])
def test_a_plan_counts_the_head_that_loading_would_untie(tmp_path, meta):
    theirs = save_as_flan_t5(tmp_path / "flan")
    (tmp_path / "flan/model.safetensors").unlink()
    model = [f"workload.name={tmp_path}/flan", f"workload.meta={meta}", "workload.seq_len=8"]
    (row,) = orchestrator.plan(["workload=hf", *model, "device=cpu"], quiet=True)
    assert row.metrics["parameters"] == theirs.num_parameters()


@pytest.mark.parametrize("notes", ["one string", [1]])
def test_notes_are_a_list_of_strings(notes):
    with pytest.raises(OrchestratorError, match="`notes` must be a list of strings"):
        Workload(torch.nn.Linear(1, 1), torch.rand, torch.sum, notes=notes)


def test_the_signature_offers_every_task():
    assert set(get_args(get_type_hints(hf.build)["task"])) == {"auto", *TASKS}
