"""Writes the binary files in files/, all from the rows of files/calls.jsonl. Needs `datasets` and `pyarrow`."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

FOLDER = Path(__file__).parent / "files"

rows = [json.loads(line) for line in (FOLDER / "calls.jsonl").read_text().splitlines()]
table = pa.Table.from_pylist(rows)

pyarrow.parquet.write_table(table, FOLDER / "calls.parquet", row_group_size=2, compression="zstd")
coded = table.set_column(0, "prompt", table["prompt"].dictionary_encode())
pyarrow.feather.write_feather(coded, FOLDER / "calls.feather")

# `datasets` keeps messages whose keys differ as JSON text, where Arrow alone makes one struct of all keys.
answers = datasets.List(datasets.Json())
features = datasets.Features(prompt=datasets.Value("large_string"), chosen=answers, rejected=answers)
train = datasets.Dataset.from_list([{name: row[name] for name in features} for row in rows], features=features)
train.to_parquet(FOLDER / "json_columns.parquet")
saved = datasets.DatasetDict(train=train, test=train.select([2]))
saved.save_to_disk(FOLDER / "saved", num_shards={"train": 2, "test": 1})
