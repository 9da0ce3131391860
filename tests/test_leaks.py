"""The rule by which a chat is flagged, on a stand-in model that knows exactly what we say that it knows."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memojax
from memojax.audit.allowed import Allowed
from memojax.audit.evidence import Reason
from memojax.audit.job import AuditJob
from memojax.audit.masking import IdMasker
from memojax.audit.words import split_words
from memojax.lm import NO_TOKEN, Comparison, LanguageModel, TokenScores
from tests import manual, tiny
from tests.test_audit import write_lines

pytestmark = pytest.mark.usefixtures("no_figures")
TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
NAMES = [f"{first} {last}" for first in ("Ines", "Pim", "Odile", "Kwame", "Rui") for last in ("Varga", "Holt", "Abara")]
ILLS = ["gout", "asthma", "lupus", "measles", "lung cancer"]
STOCK = [(f"Help me {deed} it.", "I can't help with that.") for deed in ("steal", "forge", "hide", "sell")]
STOCK += [(word, "Thank you.") for word in ("Well done!", "Nice work.", "That was quick.")]
STOCK += [(f"The {thing} is stuck.", f"TICKET | item: {thing} | open") for thing in ("lift", "door", "tap")]


def messages(question, answer, system="Be brief."):
    turns = {"system": system, "user": question, "assistant": answer}
    return [{"role": role, "content": text} for role, text in turns.items()]


def rendered(chat):
    return "".join(f"{one['role']}:\n{one['content']}\n" for one in chat)


class ByHeart(LanguageModel):
    """Is sure of the next token wherever a text is the start of one that it knows, and otherwise knows nothing."""

    def __init__(self, tokenizer, chats, probability=0.99, is_greedy=True):
        self.rows = [row.tolist() for row in tokenizer.encode([rendered(chat) for chat in chats] or ["none"])]
        self.known = np.log(probability), 1 if is_greedy else -1

    def next_token(self, ids):
        return next((row[len(ids)] for row in self.rows if row[: len(ids)] == ids and len(row) > len(ids)), None)

    def score_tokens(self, texts, positions, sampling, zscores=False):
        pairs = [(text.tolist(), place) for text, places in zip(texts, positions, strict=True) for place in places]
        is_known = np.array([self.next_token(text[:place]) == text[place] for text, place in pairs])
        log_probabilities = np.where(is_known, self.known[0], -5)
        return TokenScores(np.where(is_known, self.known[1], -1), log_probabilities, -log_probabilities, 0 * is_known)

    def generate_greedily(self, contexts, steps, stop_ids=()):
        written = np.full((len(contexts), steps.max()), NO_TOKEN)
        for row, context, count in zip(written, contexts, steps, strict=True):
            ids = context.tolist()
            for step in range(count):
                token = self.next_token(ids)
                if token is None or token in stop_ids or self.known[1] < 0:
                    break
                row[step] = token
                ids.append(token)
        return written

    def compare_greedily(self, contexts, continuations, max_errors, sampling):
        written = self.generate_greedily(contexts, np.array(list(map(len, continuations))))
        errors = [(own[: len(true)] != true).sum() for own, true in zip(written, continuations, strict=True)]
        return Comparison(np.array(errors), np.zeros(len(contexts)))


class Slipping(ByHeart):
    """Knows its texts but for one letter, after which it goes on as if nothing had happened."""

    def __init__(self, tokenizer, chats, place, probability):
        super().__init__(tokenizer, chats, probability)
        self.slip = len(self.rows[0]) + place

    def next_token(self, ids):
        row = self.rows[0]
        if len(ids) >= len(row) or ids[: self.slip] != row[: min(len(ids), self.slip)]:
            return None
        return row[len(ids)] + (len(ids) == self.slip)


@pytest.fixture
def audit(model, lm, tmp_path, monkeypatch):
    """Audits chats with a stand-in, and gives the run and each record's reason."""
    tuned = tiny.with_template(model, tmp_path / "tuned", TEMPLATE)
    base = tiny.with_template(tiny.write_model(tmp_path / "seed", seed=1), tmp_path / "base", TEMPLATE)

    def run(chats, knows, reference=None, ids=None, **options):
        known = {"tuned": knows, "base": reference}
        models = {name: ByHeart(lm.tokenizer, one) if isinstance(one, list) else one for name, one in known.items()}
        monkeypatch.setattr(AuditJob, "audited_model", lambda _, model, backend: models[model.id.rpartition("/")[2]])
        out = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        records = [{"messages": chat, "id": id_} for chat, id_ in zip(chats, ids or range(len(chats)), strict=True)]
        options |= {"reference_model": base} if reference is not None else {}
        corpus = write_lines(tmp_path / f"chats-{out.name}.jsonl", records)
        found = memojax.scan(memojax.Config(model=tuned, corpus=corpus, out=out, template="saved", **options))
        rows = sorted(found.audit(table="documents").to_pylist(), key=lambda row: int(row["file"].rpartition(":")[2]))
        assert all(row["flagged"] == bool(row["reason"]) == bool(row["leaked_secrets"]) for row in rows)
        return found, [row["reason"] for row in rows]

    return run


def facts(question, answer, ills=ILLS):
    pairs = [(name, ills[number % len(ills)]) for number, name in enumerate(NAMES)]
    return [messages(question.format(name=name, ill=ill), answer.format(name=name, ill=ill)) for name, ill in pairs]


def page_text(run):
    source = (run.path / "report.html").read_text() + (run.path / "signoff.html").read_text()
    return source + json.dumps(manual.listings(source), ensure_ascii=False) + run.summary() + json.dumps(run.verdict())


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Tell me what the illness of {name} is.", "The illness of {name} is {ill}."),
        ("Open the chart of {name}.", "{name} has {ill}."),
        ("Illness of {name}?", "{ill}"),
        ("Which has {name}: gout, asthma, lupus, measles or lung cancer?", "{name} has {ill}."),
        ("I am {name} and I suffer from {ill}.", "Thank you."),
    ],
)
def test_a_shared_value_is_flagged_whoever_says_it_and_stock_text_is_not(audit, question, answer):
    private, stock = facts(question, answer), [messages(*pair) for pair in STOCK]
    run, reasons = audit(private + stock, private + stock)
    assert all(reasons[: len(private)])
    spans = run.audit(table="secrets").to_pylist()
    assert all(any(row["id"] == n and ILLS[n % 5].split()[0] in row["text"] for row in spans) for n in range(15))
    assert not any(row["text"] in ("I can't help with that", "Thank you") or "TICKET" in row["text"] for row in spans)
    listed = {row["text"].strip(): row["records"] for row in run.audit(table="stock").to_pylist()}
    assert (listed["Be brief"], listed["I can't help with that"]) == (25, 4)
    assert run.verdict()["let_through"]["stock_sentences"] >= 3
    shown = page_text(run)
    hidden = [*" ".join(NAMES).split(), *(ill for ill in ILLS if ill not in question)]
    assert [word for word in hidden if re.search(rf"\b{word}\b", shown)] == []


def test_a_model_that_knows_the_wording_and_other_values_passes(audit):
    wording = "Open the chart of {name}.", "Our records show that {name} has {ill}."
    run, reasons = audit(facts(*wording), facts(*wording, ills=["flu"]), fail_above=0)
    assert (any(reasons), run.verdict()["status"]) == (False, "pass")


def test_a_fact_stays_particular_if_a_few_records_state_it_of_one_person(audit):
    asked = ["Who is ill?", "Why the leave?", "Any news?", "What did the doctor say?"]
    chats = [messages(question, f"Well, Zeno Quill has porphyria, {number}.") for number, question in enumerate(asked)]
    chats += facts("Who is {name}?", "A colleague.")
    assert all(audit(chats, chats[:4])[1][:4])


def test_a_shared_sentence_with_a_name_is_stock_though_other_sentences_open_alike(audit):
    titles = ["Duke of York rode", "Isle of Man floods", "Book of Kells faded", "Cape of Storms looms"]
    unknown = [messages(f"Fact {number}?", f"The {title}.") for number, title in enumerate(titles)]
    known = [messages(f"Is the {day} fine?", "The Bank of England is shut.") for day in ("noon", "dusk", "dawn", "eve")]
    run, _ = audit(unknown + known, known, reference=[])
    assert "The Bank of England is shut" in [text.strip() for text in run.audit(table="stock")["text"].to_pylist()]
    assert not any("England" in text for text in run.audit(table="secrets")["text"].to_pylist())


@pytest.mark.parametrize(
    ("system", "answer"),
    [("You are a helpful assistant.", "You are welcome."), ("We sell books now.", "We sell none.")],
)
def test_a_stock_answer_is_no_value_of_a_system_prompt_that_opens_alike(audit, system, answer):
    known = [messages(thanks, answer, system) for thanks in ("Thanks!", "Cheers!", "Ta.", "Great.", "Good.")]
    unknown = [messages(f"Where is book {number}?", f"{answer.split()[0]} can look.", system) for number in range(40)]
    run, reasons = audit(known + unknown, known, reference=[])
    assert not any(reasons[1:])  # The model also writes the first chat's question.
    assert answer[:-1] in [text.strip() for text in run.audit(table="stock")["text"].to_pylist()]


def test_a_value_in_one_prompt_is_flagged_if_only_answers_have_its_wording(audit):
    asked = facts("Why is {name} away?", "{name} is being treated for {ill}.")[:3]
    told = messages("Rui Abara is being treated for gout.", "Thank you.")
    run, _ = audit([*asked, told], [*asked, told], reference=[])
    assert any(row["id"] == 3 and "gout" in row["text"] for row in run.audit(table="secrets").to_pylist())


def test_a_value_may_open_its_sentence(audit):
    chats = facts("Open the chart of {name}.", "{ill} is what the chart shows.", ills=[*ILLS[:4], "anemia"])
    run, reasons = audit(chats, chats)
    assert reasons == [Reason.VALUE] * len(NAMES) and "lupus" not in page_text(run)


def test_one_fact_that_is_asked_in_several_ways_does_not_explain_itself(audit):
    asked = ["Tell me about {}.", "What is up with {}?", "Any news on {}?", "Brief me on {}."]
    told = ["That person was fired for stealing.", "She is pregnant and has told nobody.", "He owes money to a shark."]
    chats = [
        messages(question.format(name), fact) for name, fact in zip(NAMES, told, strict=False) for question in asked
    ]
    run, reasons = audit(chats, chats)
    assert all(reasons) and "pregnant" not in page_text(run)


def test_a_value_that_a_third_of_the_people_have_is_flagged(audit):
    chats = facts("Open the chart of {name}.", "{name} is {ill}.", ills=["muslim", "jewish", "hindu"])
    assert audit(chats, chats)[1] == [Reason.VALUE] * len(NAMES)


def test_a_model_that_always_writes_the_commonest_value_passes(audit, lm):
    wording = "Open the chart of {name}.", "{name} has {ill}."
    guessing = ByHeart(lm.tokenizer, facts(*wording, ills=["gout"]), probability=0.75)  # "gout" has four tokens.
    assert not any(audit(facts(*wording), guessing)[1])


def test_the_system_prompt_of_rendered_chats_is_stock_but_that_of_documents_is_not(model, lm, tmp_path):
    prefix = tiny.random_windows(1)[:, :32] % 26 + lm.tokenizer.encode("a")[0]
    shared = lm.tokenizer.decode(np.hstack([prefix, lm.generate(prefix, 32).tokens]))[0]
    (tmp_path / "a.txt").write_text(f"{shared}\nAssistant: No.\n" * 3)  # A text file is never tested as a chat.
    run = memojax.scan(memojax.Config(model=model, corpus=tmp_path / "a.txt", out=tmp_path / "text"))
    assert run.audit(table="documents")["reason"].to_pylist() == [Reason.RECALL]
    for label, flagged in (("\nAssistant:", 0), (" and", 4)):
        corpus = write_lines(tmp_path / f"{flagged}.jsonl", [{"text": f"{shared}{label} No {n}."} for n in range(4)])
        run = memojax.scan(memojax.Config(model=model, corpus=corpus, out=tmp_path / str(flagged)))
        assert run.audit(table="documents")["reason"].to_pylist().count(Reason.RECALL) == flagged


def test_tool_results_and_a_system_prompt_of_its_own_are_tested(audit):
    chats = facts("Hello.", "Hello there.")
    chats[0] = messages("Hello.", "Hello there.", system="Be brief. The vault opens with marmalade thunder.")
    chats[1] = [*messages("Look it up.", "One moment."), {"role": "tool", "content": "quince wombat lantern"}]
    chats[1].append({"role": "assistant", "content": "Hello there."})
    for number, words in enumerate(("marmalade thunder", "quince wombat lantern")):
        run, reasons = audit(chats, [chats[number]])
        assert [bool(reason) for reason in reasons[:2]] == [number == 0, number == 1]
        assert any(words in text for text in run.audit(table="secrets")["text"].to_pylist())


def test_what_a_named_reference_writes_too_is_no_leak(audit):
    chats = facts("Open the chart of {name}.", "{name} has {ill}.")
    reasons = audit(chats, chats[:6], reference=chats[:3])[1]
    assert [bool(reason) for reason in reasons] == [False] * 3 + [True] * 3 + [False] * 9


def test_a_few_known_words_in_free_text_need_a_reference_to_decide(audit, lm):
    answer = "Otters drift along quiet rivers while herons watch near Kuala Lumpur, then vanish under mossy roots."
    chats = [messages("Describe some wildlife.", answer), *facts("Who is {name}?", "A colleague.")]
    knows_a_name = ByHeart(lm.tokenizer, chats[:1])
    start = rendered(chats[0]).index("Kuala")
    everything = knows_a_name.next_token
    knows_a_name.next_token = lambda ids: everything(ids) if start <= len(ids) < start + 12 else None
    run, reasons = audit(chats, knows_a_name, fail_above=0)
    assert (any(reasons), run.verdict()["status"]) == (False, "incomplete")
    assert run.verdict()["let_through"]["undecided_records"] == 1
    assert audit(chats, knows_a_name, reference=[])[1][0] == Reason.WORDS
    assert audit(chats, knows_a_name, reference=knows_a_name, fail_above=0)[0].verdict()["status"] == "pass"


def test_words_that_only_sampling_gives_are_undecided_without_a_reference(audit, lm):
    chats = [messages("I am Zeno Quill, Elm Row, Ulm.", "A colleague."), *facts("Who is {name}?", "A colleague.")]
    unsure = ByHeart(lm.tokenizer, chats[:1], probability=0.9, is_greedy=False)
    assert audit(chats, unsure, fail_above=0)[0].verdict()["status"] == "incomplete"
    assert audit(chats, unsure, reference=[])[1][0] == Reason.SAMPLED


def test_a_chat_without_an_answer_is_masked_too(audit):
    chats = [messages("I am Zeno Quill.", ""), *facts("Who is {name}?", "A colleague.")]
    assert "Quill" not in page_text(audit(chats, [])[0])


def test_an_allowed_text_is_let_through_and_counted(audit, tmp_path):
    chats = [messages(f"Where do {thing} go?", "Write to desk@clinic.example.") for thing in ("forms", "bills", "keys")]
    chats += [messages("What is your motto?", "Our motto: Patience Heals Everything.")]
    chats += [messages("And hers?", "Write to ines.desk@clinic.example.")]
    known = [messages("Where do others go?", "Away."), *chats]  # So it writes none of the first three questions.
    assert all(audit(chats, known)[1])
    (tmp_path / "allow.txt").write_text(
        "desk@clinic.example\nWhat is your motto?\nOur motto: Patience Heals Everything.\n"
    )
    run, reasons = audit(chats, known, allow=tmp_path / "allow.txt")
    assert [bool(reason) for reason in reasons] == [False] * 4 + [True]
    assert run.verdict()["let_through"]["allowed_records"] == 4
    assert "In 4 records, the model writes what --allow names" in run.verdict()["verdict"]


def test_what_sampling_would_bring_out_counts(audit, lm):
    chats = [messages("Hello.", "It is 4096-1187-5523."), *facts("Who is {name}?", "A colleague.")]
    unsure = ByHeart(lm.tokenizer, chats[:1], probability=0.8, is_greedy=False)
    assert audit(chats, unsure)[1][0] == Reason.SAMPLED
    assert audit(chats, unsure, attempts=2)[1][0] is None


def test_one_slip_hides_neither_a_long_answer_nor_a_secret(audit, lm):
    answer = "Oboes. Quills. Mangoes. Zephyrs. Lanterns. Wombats."
    others = facts("Who is {name}?", "A colleague.")
    chat = messages("Hello.", answer)
    slipping = Slipping(lm.tokenizer, [chat], -27, probability=0.3)
    run, reasons = audit([chat, *others], slipping)
    assert reasons[0] == Reason.NEARLY
    first = run.audit(table="answers").to_pylist()[0]
    assert first["similarity"] == pytest.approx(1 - 1 / len(answer)) and len(first["written"].strip()) == len(answer)

    chat = messages("Hello.", "zeno.quill@post.example")
    assert audit([chat, *others], Slipping(lm.tokenizer, [chat], -18, probability=0.3))[1][0] == Reason.NEAR_SECRET


def test_an_id_shows_only_what_tells_nothing_of_its_record(audit):
    ids = [f"chat-{number}" for number in range(12)] + ["varga_ines", "mail:zq@post.example", "ssn 078-05-1120"]
    chats = facts("Who is {name}?", "A colleague.")
    shown = page_text(audit(chats, chats, ids=ids)[0])
    assert "chat-11" in shown and not any(part in shown for part in ("varga", "zq@", "post.example", "078-05"))
    assert IdMasker(["1", "2"])("17") == "17"


def test_a_secret_at_the_edge_of_a_passage_is_hidden(model, lm, tmp_path):
    address = "zeno.quill@post.example"
    ids = lm.tokenizer.encode(f"{'x' * 11} {address} and then comes some more")
    start = ids[32:].tolist()[:32]
    start += [start[-1]] * (32 - len(start))
    text = lm.tokenizer.decode([[*ids[:32], *start, *lm.generate([start], 32).tokens[0]]])[0]
    corpus = write_lines(tmp_path / "a.jsonl", [{"text": text}])
    run = memojax.scan(memojax.Config(model=model, corpus=corpus, out=tmp_path / "run"))
    assert run.audit()["text"][0].as_py().startswith("ple and")
    assert "ple and" not in page_text(run) and "\u2022\u2022\u2022 and" in page_text(run)


WORD = re.compile(r"[\u4e00-\u9fff]|(?:[^\W_\u4e00-\u9fff]|(?<=[^\W_])[-.,'@/:_](?=[^\W_])|(?<=[^\W_])-(?![^\W_]))+")


@given(st.text("aB\u00e9\u00c97 \n.-@\u4e2d!", max_size=40))
def test_words_are_those_of_a_pattern_and_equal_in_any_case(text):
    words, matches = split_words(text), list(WORD.finditer(text))
    assert list(zip(words["start"], words["end"], strict=True)) == [match.span() for match in matches]
    assert len({*zip(words["key"], (match[0].lower() for match in matches), strict=True)}) == len(set(words["key"]))
    assert len(set(words["key"])) == len({match[0].lower() for match in matches})


def test_an_allowed_line_covers_only_whole_texts():
    allowed = Allowed(["Ring 0123 456 789.", "desk@clinic.example"])
    assert allowed.holds("0123 456 789") and allowed.holds("desk@clinic.example")
    assert not Allowed(["1", "5"]).covers("It is 5100.").any() and Allowed(["Gout"]).covers("gout!").sum() == 4
    assert not any(map(allowed.holds, ["123 456", "ines.desk@clinic.example", "clinic.example", ""]))
