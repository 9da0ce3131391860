"""Tokenizers as they are saved, with the right values from transformers and tokenizers."""

import pytest
import tokenizers
from transformers import AutoTokenizer

from memojax.lm.source import find_model
from tests import tiny


@pytest.mark.parametrize(("template", "lead"), [("$A", ()), ("B $A", (0,)), ("$A B", ()), ("B B $A B", (0, 0))])
def test_the_lead_is_what_transformers_puts_before_a_text(tmp_path, template, lead):
    path = str(tiny.write_model(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.post_processor = tokenizers.processors.TemplateProcessing(single=template, special_tokens=[("B", 0)])
    backend.save(path)
    source = find_model(str(tmp_path))
    assert source.lead == lead
    expected = [*lead, *source.tokenizer.encode(["text"])[0]]
    assert AutoTokenizer.from_pretrained(tmp_path).encode("text")[: len(expected)] == expected
