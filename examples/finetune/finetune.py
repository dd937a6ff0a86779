"""Fine-tunes a Hugging Face classifier on a text file with one `label<TAB>sentence` a line.

In this folder:

    orchestrator --config-dir conf experiment=finetune capture=eager,compile,fused

The sample, reviews.tsv, is model-written and model-labelled. It is there to time steps on
sentences of many lengths, not to measure accuracy.
"""

from pathlib import Path

from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from orchestrator import OrchestratorError, Workload


def read(path: str) -> list[tuple[str, str]]:
    """Each line's label and sentence. Blank lines are skipped."""
    rows = []
    for number, raw in enumerate(Path(path).read_bytes().splitlines(), 1):
        try:
            line = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise OrchestratorError(f"{path}, line {number}: not UTF-8") from None
        label, _, sentence = (part.strip() for part in line.partition("\t"))
        if label and sentence:
            rows.append((label, sentence))
        elif line.strip():
            raise OrchestratorError(f"{path}, line {number}: expected label<TAB>sentence")
    return rows


def build(
    text: str, name: str = "distilbert/distilbert-base-uncased", max_length: int = 64
) -> Workload:
    """`text` is the file's path, and `name` a hub id or a folder."""
    rows = read(text)
    labels = dict(enumerate(sorted({label for label, _ in rows})))
    if len(labels) < 2:  # with one, transformers would switch to regression
        raise OrchestratorError(f"{text}: needs at least two labels, and has {len(labels)}")
    ids = {label: index for index, label in labels.items()}
    tokenizer = AutoTokenizer.from_pretrained(name)
    samples = [
        {**tokenizer(sentence, truncation=True, max_length=max_length), "label": ids[label]}
        for label, sentence in rows
    ]
    model = AutoModelForSequenceClassification.from_pretrained(name, id2label=labels, label2id=ids)
    return Workload(
        model=model.train(),
        # Each batch is padded to its longest sentence. The sweep sets its size and the order.
        data=DataLoader(samples, collate_fn=DataCollatorWithPadding(tokenizer)),
        loss=lambda model, batch: model(**batch).loss,
    )
