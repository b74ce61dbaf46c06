"""`lingprobe steer` and `lingprobe evaluate`."""

import json
import os
import re

import pandas
import pytest
import torch
from tiny_steering import PROMPT, WORDS, tiny_steerer

from lingprobe import Direction, InputError, Sample
from lingprobe.cli.main import main
from lingprobe.report.samples import SamplePrinter
from lingprobe.steering.samples import load_samples, save_samples


@pytest.fixture
def run(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bag.txt").write_text("\n".join(WORDS))

    def command(line, *more, status=0):
        name, *arguments = line.split()
        assert main([name, "-M", str(tiny_folder), "--length", "8", "--ignore_eos", *arguments, *more]) == status
        return capsys.readouterr()

    return command


def test_every_flag_of_run_pplm(run, tmp_path):
    options = {"stepsize": 0.03, "temperature": 0.9, "top_k": 5, "num_iterations": 2, "grad_length": 6, "seed": 4}
    options |= {
        "window_length": 3,
        "horizon_length": 2,
        "gamma": 1.0,
        "gm_scale": 0.8,
        "kl_scale": 0.1,
        "num_samples": 2,
    }
    flags = " ".join(f"--{name} {value}" for name, value in options.items())
    switches = "--decay --no_cuda --colorama --class_label -1 --verbosity very_verbose"
    printed = run(f"steer -B bag.txt {flags} {switches} --out new/out.jsonl --cond_text", PROMPT).out
    records = [json.loads(line) for line in (tmp_path / "new/out.jsonl").read_text().splitlines()]
    expected = tiny_steerer().generate(PROMPT, [WORDS], length=8, decay=True, stop_at_eos=False, **options)
    assert [record["steered"] for record in records] == [False, True, True]
    assert [(r["prompt"], r["text"], r["token_ids"]) for r in records[1:]] == [
        (PROMPT, s.text, s.token_ids) for s in expected
    ]
    assert printed.index("Plain sample") < printed.index("Steered sample 2") < printed.rindex("token 8: loss")


def test_one_sample_is_greedy_unless_asked(run):
    assert run("steer -B bag.txt --seed 1").out == run("steer -B bag.txt --seed 2").out
    assert run("steer -B bag.txt --seed 1 --sample").out != run("steer -B bag.txt --seed 2 --sample").out


def test_a_greedy_loop_comes_with_advice(run):
    assert "add --sample" in run("steer --length 60").err
    assert not run("steer --length 60 --sample").err


def test_strength_is_the_default(run):
    line = "steer -B bag.txt --verbosity very_verbose"
    assert run(line).out == run(f"{line} --strength 1").out != run(f"{line} --strength 2").out


def test_a_repeated_option_adds_to_its_list(run):
    line = "steer --verbosity verbose -B"
    joined = run(f"{line} bag.txt;space --steer-heads 1,1 2,2").out
    assert run(f"{line} bag.txt -B space --steer-heads 1,1 --steer-heads 2,2").out == joined


def test_colours_follow_whole_entries_across_pieces(capsys):
    printer = SamplePrinter(["tide pool", "war"], loss_detail=0)
    for piece in " the", " tide", " pool", " war", "lock", " and", " war":
        printer.write(piece)
    printer.finish(Sample("", "", [], True))
    assert (
        re.sub(r"\x1b\[31m(.*?)\x1b\[0m", r"<\1>", capsys.readouterr().out) == " the <tide pool> warlock and <war>\n\n"
    )


def test_prompts_from_a_file(run, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("\ufeffOne\r\n\r\n  [bold]Two\x1b[2J ".encode())
    printed = run("steer --prompts prompts.txt --avoid bag.txt --best-of 2 --steer-heads 1,1 2,3 --out out.jsonl").out
    assert [sample.prompt for sample in load_samples("out.jsonl")] == ["One", "[bold]Two\x1b[2J"] * 2
    assert "[bold]Two\\x1b[2J" in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("steer -B cooking", "unknown topic"),
        ("steer -B bag.txt --out bag.txt", "one of the inputs"),
        ("steer -B bag.txt --out .", "is a folder"),
        ("steer -B bag.txt --length 500", "context holds"),
        ("steer -D generic", "needs discrim_weights"),
        ("steer -D sentiment --class_label 2", "train-head"),
        ("steer --uncond --prompts bag.txt", "cannot go together"),
        ("steer -B bag.txt --top-heads 3", "probe result"),
        ("steer --strength 2", "needs something to steer by"),
        ("steer --top_p 2", "at most 1"),
        ("evaluate", "something to steer by"),
        ("evaluate --samples bag.txt", "bag.txt:1: not JSON"),
    ],
)
def test_errors_come_before_any_text(run, line, message):
    printed = run(line, status=2)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


def test_evaluate_generates_matching_samples_or_reads_them(run, tiny_folder):
    shared = "-B bag.txt --num_samples 6"
    assert "bag_word_rate" in run(f"evaluate {shared} --out made.csv --judge", str(tiny_folder)).out
    run(f"steer {shared} --out samples.jsonl")
    printed = run("evaluate -B bag.txt --samples samples.jsonl --out read.csv --judge", str(tiny_folder))
    assert "have no effect: pretrained_model, length, stop_at_eos\n" in printed.err
    made, read = (pandas.read_csv(name, index_col="condition") for name in ("made.csv", "read.csv"))
    assert made.samples.to_dict() == dict.fromkeys(["plain", "prompted", "logit-bias", "steered"], 6)
    assert read.samples.tolist() == [1, 6]
    assert made.loc["steered"].tolist() == pytest.approx(read.loc["steered"].tolist())


def test_links_and_pipes_are_written_through(tmp_path):
    samples, link, pipe = [Sample("a", "b", [1], True)], tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("target")
    save_samples(link, samples)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save_samples(pipe, samples)
        assert reader.read() == (tmp_path / "target").read_bytes()
    assert (link.is_symlink(), pipe.is_fifo()) == (True, True)


def test_samples_survive_their_file(tmp_path):
    samples, path = tiny_steerer().generate("é\u2028\n", [WORDS], length=3, num_samples=2), tmp_path / "samples.jsonl"
    save_samples(path, samples)
    assert load_samples(path) == samples
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match=":1: format version 2"):
        load_samples(path)


def test_a_topic_and_a_direction_from_the_command_line(run, tmp_path):
    Direction(torch.eye(24)[0], 1, torch.ones(()), torch.zeros(2), torch.ones(())).save("own.safetensors")
    run("steer --topic sea --direction own.safetensors --strength -0.5 --out out.jsonl --cond_text", PROMPT)
    options = {"topic": "sea", "direction": "own.safetensors", "strength": -0.5, "sample": False, "stop_at_eos": False}
    assert load_samples("out.jsonl")[1].token_ids == tiny_steerer().generate(PROMPT, length=8, **options)[0].token_ids
    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "Hi"}]')
    assert "no chat template" in run("steer --messages chat.json", status=2).err


def test_evaluate_draws_control_against_fluency(run, tiny_folder, tmp_path):
    line = f"evaluate --topic sea --num_samples 2 --strengths 0.5 1 --judge {tiny_folder} --embedder {tiny_folder}"
    assert "topic_similarity" in run(f"{line} --no-baselines --plot plot.png --out table.csv").out
    assert pandas.read_csv("table.csv").condition.tolist() == ["plain", "steered 0.5", "steered 1"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
