import math
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import datasets
import pandas as pd
import pytest
from conftest import GOLDEN

import dpo_hpc


def test_a_dataset_trains_as_its_file_does_on_any_number_of_ranks(tiny, rows):
    data = datasets.Dataset.from_list(rows)
    run = dpo_hpc.train(
        train_dataset=data, eval_dataset=data.select(range(2)), eval_strategy="steps", eval_steps=2, **tiny
    )
    train = run.metrics()
    assert run.is_finished and list(train.index) == [1, 2, 3]
    assert train.loss[1] == pytest.approx(math.log(2)) and train.loss[3] != train.loss[1]
    assert 2 in run.metrics("eval").index and "rewards/margins" in run.metrics("eval")
    assert len(run.metrics("pairs")) == 6 and run.options["learning_rate"] == 1e-3
    assert "findings" in run.report()

    data.to_parquet("pairs.parquet")
    other = dpo_hpc.train(dataset_name="pairs.parquet", ranks=2, **tiny | {"output_dir": "other"})
    pd.testing.assert_series_equal(other.metrics().loss, train.loss, rtol=1e-4)
    assert other.metrics("ranks")["compute"].shape == (3, 2)

    assert len(dpo_hpc.evaluate(run, eval_dataset=pd.DataFrame(rows[:3]))) == 3
    samples = dpo_hpc.generate(run, ["--help", "Hello"], max_new_tokens=3, num_samples=2, ignore_eos=True)
    assert [len(ids) for ids in samples.completion_ids] == [3] * 4
    as_chat = dpo_hpc.generate(run, [[{"role": "user", "content": "Hello"}]], max_new_tokens=1)
    assert as_chat.prompt_ids[0] == samples.prompt_ids[2] != samples.prompt_ids[0]
    assert (dpo_hpc.export(run, "exported") / "model.safetensors").is_file()


def test_keywords_reach_the_program_as_they_are(tiny, rows):
    given = dict(
        use_peft=True,
        lora_target_modules=["q_proj", "v_proj"],
        loss_type=["sigmoid", "sft"],
        loss_weights=[1, 0.5],
        max_length=None,
        learning_rate=5e-7,
        output_dir="--a b",
    )
    plan = dpo_hpc.plan(train_dataset=rows, chat_template_kwargs={"enable_thinking": False}, **tiny | given)
    assert plan["fits"] and plan["options"]["learning_rate"] == 5e-7 and plan["options"]["max_length"] is None
    assert all(word in str(plan["options"]) for word in ("v_proj", "sft", "0.5", "--a b", "enable_thinking"))
    mixture = [{"path": str(GOLDEN / "data/chat.jsonl")}]
    assert "chat.jsonl" in str(dpo_hpc.plan(datasets=mixture, **tiny)["options"]["datasets"])
    with pytest.raises(TypeError, match="one split"):
        dpo_hpc.plan(train_dataset=datasets.DatasetDict(train=datasets.Dataset.from_list(rows)), **tiny)


@pytest.mark.parametrize("ranks", [1, 2])
def test_exit_codes_are_exceptions(tiny, rows, ranks):
    options = tiny | {"train_dataset": rows, "ranks": ranks}
    with pytest.raises(dpo_hpc.InputError, match="learning_rate") as refused:
        dpo_hpc.train(learning_rat=1, **options)
    assert refused.value.exit_code == 2 and "mpirun" not in str(refused.value)
    with pytest.raises(dpo_hpc.Fault, match="Lower learning_rate"):
        dpo_hpc.train(**options | {"learning_rate": 1e30, "output_dir": "blown"})
    with pytest.raises(dpo_hpc.Stopped, match="stop_after_steps"):
        dpo_hpc.train(stop_after_steps=2, **options)
    assert not dpo_hpc.Run("run").is_finished
    assert list(dpo_hpc.train(**options).metrics().index) == [1, 2, 3]


def test_an_interrupt_saves_the_run(tiny):
    options = {name: str(value) for name, value in tiny.items()} | {"max_steps": 10**6, "logging_steps": 1, "ranks": 2}
    # A shell's background job starts with SIGINT ignored.
    code = "import dpo_hpc, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code += f"dpo_hpc.train(dataset_name={str(GOLDEN / 'data/chat.jsonl')!r}, **{options!r})"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True, process_group=0) as python:
        next(line for line in python.stderr if line.startswith("step"))
        os.killpg(python.pid, signal.SIGINT)  # as a terminal does
        assert "KeyboardInterrupt" in python.stderr.read()
    assert list(Path("run").glob("checkpoint-*/manifest.json"))


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    scripts = Path(sysconfig.get_path("scripts"))
    (tmp_path / "bin").mkdir()
    shutil.copy(scripts / "dpo_hpc", tmp_path / "bin")  # away from the libraries that came with it
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path / "bin"))
    with pytest.raises(dpo_hpc.NotInstalled, match="libarrow.*libparquet"):
        dpo_hpc.call("--version")
