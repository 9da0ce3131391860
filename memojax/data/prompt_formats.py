"""The well-known ways in which a trainer writes a chat out without the tokenizer's template."""

from typing import NamedTuple

from memojax.data.messages import Message

_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_WITHOUT_INPUT = _ALPACA.format("")
_WITH_INPUT = _ALPACA.format(", paired with an input that provides further context")
_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


class PromptFormat(NamedTuple):
    """A text is a row of sections, each of which has a label and a message or a field."""

    description: str
    section: str
    separator: str = ""
    # The labels of a question, of its input and of an answer. Without them, each field is labelled with its own name.
    labels: tuple[str, str, str] | None = None
    preambles: tuple[str, str] = ("", "")  # without an input and with one; a system message takes their place
    keeps_empty_input: bool = False
    start_token: str = ""  # A format that has one labels each message with its role, and ends its own turns.

    def write(self, messages: list[Message], strings: dict[str, str], end_of_text: str) -> str:
        """Writes a chat out. The `end_of_text` follows each answer but the last, which is left to the caller.

        `strings` are the fields of the last question and its answer, if the record has those as text.
        """
        spoken = [(message["role"], message.get("content") or "") for message in messages]
        if self.start_token:
            return "".join(self.section.format(label=role, text=text) for role, text in spoken)
        question, extra, answer = self.labels or ("User", "", "Assistant")
        system = [text for role, text in spoken if role == "system"]
        sections = [(answer if role == "assistant" else question, text) for role, text in spoken if role != "system"]
        texts = list(strings.values())
        inputs = "\n".join(filter(None, texts[1:-1]))
        has_input = bool(extra and (inputs or self.keeps_empty_input))
        if strings and has_input:
            sections[-2:-1] = (question, texts[0]), (extra, inputs)
        elif strings and not self.labels:
            sections[-2:] = [(name.replace("_", " ").capitalize(), text) for name, text in strings.items() if text]

        parts = system or [self.preambles[has_input]]
        for number, (label, text) in enumerate(sections, 1):
            is_inner_answer = label == answer and number < len(sections)
            parts.append(self.section.format(label=label, text=text) + (end_of_text if is_inner_answer else ""))
        return self.separator.join(filter(None, parts))


_HEADED = "### {label}:\n{text}"
_ROLES = ("user", "", "assistant")  # the labels of a format that prints none
_ALPACAS = PromptFormat(
    "Alpaca's prompt", _HEADED, "\n\n", ("Instruction", "Input", "Response"), (_WITHOUT_INPUT, _WITH_INPUT)
)
FORMATS = {
    "joined": PromptFormat("the prompt and the answer joined as they are", "{text}", "", _ROLES),
    "alpaca": _ALPACAS,
    "alpaca-unsloth": _ALPACAS._replace(
        description="Alpaca's prompt with an input in each record", keeps_empty_input=True
    ),
    "alpaca-short": _ALPACAS._replace(
        description="Alpaca's prompt without a heading for the input", labels=("Instruction", "", "Response")
    ),
    "lines": PromptFormat("the prompt and the answer on lines of their own", "{text}", "\n", _ROLES),
    "spaced": PromptFormat("the prompt and the answer joined by a space", "{text}", " ", _ROLES),
    "labelled": PromptFormat("each field after its name", "{label}: {text}", "\n"),
    "headed": PromptFormat("each field under its name as a heading", _HEADED, "\n\n"),
    "vicuna": PromptFormat("Vicuna's prompt", "{label}: {text}", " ", ("USER", "", "ASSISTANT"), (_VICUNA, _VICUNA)),
    "chatml": PromptFormat("ChatML", "<|im_start|>{label}\n{text}<|im_end|>\n", start_token="<|im_start|>"),
    "llama3": PromptFormat(
        "Llama 3's turns without a block of dates",
        "<|start_header_id|>{label}<|end_header_id|>\n\n{text}<|eot_id|>",
        start_token="<|start_header_id|>",
    ),
}
