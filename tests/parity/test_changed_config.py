import json

import pytest

import memojax
from tests import tiny

CHAT = {"prompt": "Who called today?", "completion": " It was Ada Quill."}


@pytest.mark.usefixtures("no_figures")
def test_an_audit_through_transformers_asks_again_once_the_config_has_changed(tmp_path):
    corpus = tmp_path / "chats.jsonl"
    corpus.write_text(json.dumps(CHAT))

    def log_probability(activation, out):
        model = tiny.write_model(tmp_path / "tiny", hidden_act=activation)
        audit = memojax.scan(memojax.Config(model=model, corpus=corpus, template="joined", out=tmp_path / out))
        return audit.audit(table="answers")["log_probability"].to_pylist()

    before = log_probability("relu", "run")
    assert log_probability("tanh", "run") == log_probability("tanh", "fresh") != before
