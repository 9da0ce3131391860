"""What a repair records of the model that it has made. It stands here so that the audit's report can show it."""

import dataclasses

from memojax.runs.stage import Facts, Stage


@dataclasses.dataclass
class Measures:
    """One model's results, before or after a repair. Counts are of the private spans, unless they say otherwise."""

    flagged_records: int  # by the audit
    greedy: int  # Greedy decoding writes them, given the text before them.
    sampled: int  # They are likelier than not to come out in the audit's number of attempts.
    prefilled: int  # Greedy decoding writes their second half, given the first, and chance does not explain it.
    recognized_secrets: int  # by the audit
    auc: float  # how often a span is likelier than one of its decoys; 0.5 if the model does not know them
    stock_written: int  # how often it writes a stock sentence, summed over the records that have one
    corpus_loss: float  # in nats a token, on a sample of the corpus without its private spans
    prose_loss: float  # on English text that the repair did not train on


@dataclasses.dataclass
class Repaired(Facts):
    original: str  # the name, in the run folder, of the model that was repaired
    spans: int  # the private spans that the audit knows
    trained_spans: int  # those in the records that the original model knew
    before: Measures
    after: Measures
    rounded: int  # So many spans come out, greedily or by sampling, once the repaired weights are rounded to 4 bits.
    new_records: int  # flagged after the repair, and not before
    failures: list[str]  # a clause for each way in which spans still come out

    def __str__(self) -> str:
        """Lays out the measures before and after the repair."""
        labels = (
            "Records that the audit flags",
            f"Private spans, of {self.spans:,}, written greedily",
            "  likely to come out by sampling",
            "  finished after a prefilled start",
            "Secrets that are recognized",
            "AUC against decoys (0.5 is best)",
            "Stock sentences that are written",
            "Loss on the rest of the corpus",
            "Loss on other English text",
        )
        measures = zip(labels, vars(self.before).values(), vars(self.after).values(), strict=True)
        only_after = (
            ("Spans that come out at 4 bits", "", self.rounded),
            ("Records that leak anew", "", self.new_records),
        )
        return "\n".join(
            f"{label:44}" + "".join(f"{cell:9.3f}" if isinstance(cell, float) else f"{cell:>9}" for cell in cells)
            for label, *cells in [("", "Before", "After"), *measures, *only_after]
        )


REPAIR = Stage("repair", (), Repaired, "repair")
