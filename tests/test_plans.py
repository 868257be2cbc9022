"""Time Control's decoders: training, planned generation, infilling, and their experiments."""

import itertools

import pytest
import tiny
import torch
from jobs import assert_same_run, curve
from probes import callbacks
from torchmetrics.functional.text import sacre_bleu_score

import steerlet
from steerlet.api import generator
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.words import WordList
from steerlet.generation.contract import unguided
from steerlet.guides.time_control.conditioning import DocumentPlace, Plans
from steerlet.guides.time_control.decoding import NEVER, PlannedState
from steerlet.guides.time_control.infilling import overlap
from steerlet.guides.time_control.pace import Pace
from steerlet.guides.time_control.structure import Structure
from steerlet.training.building import build_data, build_module
from steerlet.training.settings import parse_settings

FIRST, LAST = "The mayor praised the bridge.", "A farmer denied two schools."


@pytest.fixture
def flags(models, sections, encoder):
    return {**tiny.time_control_settings(models, sections, "bridge_decoder"), "model.encoder": encoder}


@pytest.fixture(scope="module")
def plan(decoder):
    return steerlet.load(decoder, device="cpu")


def built(flags):
    settings = parse_settings(tiny.flags(flags), "train", "")
    data = build_data(settings)
    module = build_module(settings, data, torch.device("cpu"))[0]
    data.prepare(module.tokens)
    return module, data


def sentences(sample):
    return [sentence for section in sample.sections for sentence in section["sentences"]]


@pytest.mark.parametrize(
    ("lm", "conditioning", "rank"),
    [
        ("gpt2", "bridge", 0),
        ("llama", "bridge", 2),
        ("gpt2", "progress", 2),
        ("gpt2", "section", 0),
        ("llama", "section_start", 0),
    ],
)
def test_generation_gives_each_position_what_training_does(cli, flags, models, tmp_path, lm, conditioning, rank):
    """The export, token by token and on both paths, against the trained module's one pass. Also exact resume."""
    given = {**flags, "model.lm": models[lm], "model.conditioning": conditioning, "model.lora_rank": rank}
    cli("train", *tiny.flags({**given, "run_dir": "run"}))
    if conditioning == "bridge":
        cli("train", *tiny.flags({**given, "run_dir": "broken", **callbacks(Signal={"step": 3})}), code=143)
        cli("train", *tiny.flags({**given, "run_dir": "broken"}))
        assert_same_run(tmp_path / "run", tmp_path / "broken")
    module, data = built(given)
    saved = torch.load("run/checkpoints/best.ckpt", weights_only=True)
    module.on_load_checkpoint(saved)
    module.load_state_dict(saved["state_dict"])
    batch = data.collate([min(data.held_out["test"], key=lambda x: (x["unlearned"], x["sentence"] - len(x["rows"])))])
    inputs, loaded = batch["tokens"][:, :-1], steerlet.load("run", device="cpu")
    expected = module.eval().logits(inputs, torch.ones_like(inputs), batch)[0].detach()
    plans, opening = Plans(batch["latents"], batch["counts"]), inputs[0, 1:4].tolist()
    with loaded.lm.running():
        row = steerlet.Batch(loaded.lm, [opening], [[()]], 90, [None])
        branches, found = PlannedState(loaded, unguided, row, plans, [NEVER], None), []
        for token in inputs[0, 4:]:
            found.append(branches.logits()[0])
            branches.step(token[None])
        found.append(branches.logits()[0])
    allowed = torch.stack(found).isfinite()
    assert allowed.gather(1, batch["tokens"][0, 4:, None]).all()
    torch.testing.assert_close(torch.stack(found)[allowed], expected[3:][allowed], atol=2e-3, rtol=0)


def test_a_position_carries_the_latent_of_its_targets_sentence_in_every_piece(flags):
    module, data = built({**flags, "data.max_tokens": 16})
    rows, tally = tiny.sectioned(1, seed=5)[0], SkipCounter()
    document = Document(" ".join(row["text"] for row in rows), None, {"sections": rows})
    outline = data.splitter(document)
    latents, spelled = module.encoder.encode(outline.sentences), module.marks.spelled(outline)
    conditioning = module.conditioning
    conditioning.projection.data = torch.eye(4, 32)
    expected = torch.cat(
        [*(z.expand(len(ids), 4) for z, ids in zip(latents, spelled, strict=True)), conditioning.end[None, :4]]
    )

    seen, targets, added = [], [], []
    conditioning.register_forward_hook(lambda *call: seen.append(call[2]))
    for example in data.cut([document], tally):
        batch = data.collate([example])
        assert module(batch)[0, 1] == len(example["tokens"]) - 1 - example["unlearned"]
        targets += example["tokens"][1 + example["unlearned"] :].tolist()
        added.append(seen[-1][0, example["unlearned"] :, :4])
    assert len(added) > 2
    assert tally["documents over 16 tokens learned in pieces"] == 1
    assert targets == [*(token for ids in spelled for token in ids), 0]
    torch.testing.assert_close(torch.cat(added), expected, atol=1e-4, rtol=0)


def test_the_loss_is_the_cross_entropy_with_more_weight_after_a_boundary(flags):
    """The conditioning starts at 0 within the plan, so transformers' own pass gives each token's nats."""
    module, data = built({**flags, "model.boundary_weight": 5})
    module.eval().piece_tokens = 50
    module.conditioning.end.data.zero_()
    batch = data.collate(list(data.held_out["test"])[:2])
    expected = 0
    for tokens, length, unlearned in zip(batch["tokens"], batch["lengths"], batch["unlearned"], strict=True):
        log_probs = module.network(tokens[None, :length]).logits[0].log_softmax(-1)
        for place in range(unlearned, length - 1):
            weight = 5 if place == 0 or tokens[place] == module.marks.boundary else 1
            expected -= weight * log_probs[place, tokens[place + 1]].item()
    assert module.training_step(batch, 0)["loss"].item() == pytest.approx(expected / (2 * 50), rel=1e-4)


def test_a_trained_decoder_ends_by_itself_where_its_plan_does(plan):
    for count in (4, 7):
        samples = steerlet.generate(plan=plan, sentences=count, samples=20, top_k=3, plan_shape="empirical")
        assert sum(sample.ended and len(sentences(sample)) == count for sample in samples) >= 16
    assert samples[0].document.startswith("## start\n\nThe mayor")
    assert not any("<|" in sample.document for sample in samples)


def outline_of(sample):
    return tuple((section["name"], len(section["sentences"])) for section in sample.sections)


def test_by_default_a_document_has_the_outline_of_a_training_document(plan, flags):
    """At a temperature that leaves the decoder no sense of structure."""
    _, data = built(flags)
    real = {tuple((name, len(span)) for name, span in one.outline.spans()) for one in data.training_documents}
    hot = {"plan": plan, "sentences": 6, "samples": 12, "top_k": 0, "temperature": 2.5, "max_new_tokens": 600}
    found = {outline_of(sample) for sample in steerlet.generate(**hot)}
    assert len(found) > 1
    assert found <= real
    assert not {outline_of(sample) for sample in steerlet.generate(**hot, plan_shape="empirical")} <= real
    for sample in steerlet.generate(plan=plan, force_length=True, max_new_tokens=120, samples=4):
        assert [name for name, _ in outline_of(sample)] == [name for name, _ in next(iter(real))]


def test_sections_that_are_given_out_of_order_are_not_overruled(cli, decoder, plan):
    asked = ["generate", "--plan", decoder, "--sentences=6", "--json"]
    said, free = (cli(*asked, f"--prompt=## end\n{LAST}", *more) for more in ([], ["--plan_shape=empirical"]))
    assert "do not fit" in said.err
    assert said.rows == free.rows
    assert "do not fit" not in cli(*asked, "--prompt", FIRST).err


def test_given_sentences_are_kept_and_pin_the_plan(cli, decoder, plan):
    rows = cli(
        "generate", "--plan", decoder, "--prompt", FIRST, "--last", LAST, "--sentences=5", "--samples=4", "--json"
    ).rows
    for row in rows:
        written = [sentence for section in row["sections"] for sentence in section["sentences"]]
        assert (written[0], written[-1], len(written)) == (FIRST, LAST, 5)
        assert row["document"] == f"## start\n\n{FIRST}{row['text']}"
    for shape in ("empirical", "bridge"):
        planner = generator(plan=plan, last=LAST, sentences=5, plan_shape=shape).guides[0].guide
        path = planner.plan(planner.prompt(FIRST, 1), (0,), 9)
        assert len(path) == 5
        torch.testing.assert_close(path[[0, -1]].float(), plan.encoder.encode([FIRST, LAST]), atol=1e-4, rtol=0)
    assert sentences(steerlet.generate("The mayor praised", plan=plan, greedy=True)[0])[0].startswith(
        "The mayor praised "
    )


def test_a_forced_plan_waits_for_short_sentences_and_skips_no_latent_after_a_long_one():
    """Four latents over 40 tokens, after one given sentence."""
    pace, ends = Pace([1, 1], [4, 4], 40, 4.0, torch.device("cpu")), [range(4, 41, 4), [30, 33, 36, 39]]
    counts = torch.tensor([[1 + sum(end <= written for end in own) for own in ends] for written in range(41)])
    for before, now in itertools.pairwise(counts):
        pace.step(before, now)
    found = pace(DocumentPlace(torch.arange(10).expand(2, -1), None)).sentence.tolist()
    assert found[0] == [0, 1, 1, 2, 2, 2, 3, 3, 4, 4]
    assert found[1][:5] == [0, 1, 2, 3, 4]


def test_forced_text_runs_past_the_context_and_no_sample_depends_on_its_neighbours(plan):
    prompts = ["", FIRST, f"{FIRST} {FIRST} Police"]
    forced, words = {"force_length": True, "max_new_tokens": 104}, WordList("some", ("the", "a"))
    fixed = steerlet.Pplm(stepsize=0.1, num_iterations=1)
    for options in (
        forced,
        {},
        {**forced, "words": words, "method": "weighted"},
        {**forced, "words": words, "pplm": fixed},
    ):
        batched, single = (steerlet.generate(prompts, plan=plan, samples=2, batch_size=n, **options) for n in (64, 1))
        assert [sample.token_ids for sample in batched] == [sample.token_ids for sample in single]
        if "force_length" in options:
            assert all(len(sample.token_ids) == 104 and not sample.ended for sample in batched)


def test_infilling_writes_one_sentence_from_the_midpoint(cli, decoder, plan):
    (sample,) = steerlet.infill(f"{FIRST} ___ {LAST}", plan=plan, greedy=True)
    assert sentences(sample) == [FIRST, sample.text, LAST]
    assert (
        sample.text in cli("generate", "--plan", decoder, "--infill", "--greedy", "--prompt", f"{FIRST} ___ {LAST}").out
    )
    planner = generator(plan=plan, infill=True, plan_noise=0).guides[0].guide
    before, middle, after = planner.plan(planner.prompt(f"{FIRST} ___ {LAST}", 1), (0,), 9)
    torch.testing.assert_close(middle, (before + after) / 2)


def test_a_plan_a_topic_an_energy_and_coherence_work_in_one_call(cli, decoder, trained, tmp_path):
    (tmp_path / "list.txt").write_text("the\na\n")
    guides = ["--plan", decoder, "--words=list.txt", "--energy", trained, "--coherence", decoder, "--strength=0.2"]
    for resample in ("whole", "smc"):
        said = cli("generate", *guides, "--candidates=4", "--sentences=4", "--resample", resample, "--json")
        assert set(said.rows[0]["scores"]) == {"energy", "coherence", "words"}
    assert "is another model" in said.err
    smoothest = [steerlet.generate(plan=decoder, coherence=decoder, candidates=n, sentences=5)[0] for n in (1, 16)]
    assert smoothest[1].scores["coherence"] < smoothest[0].scores["coherence"]
    assert cli("generate", "--lm", decoder, "--prompt", "The", "--json").rows[0]["text"]


def test_what_could_not_be_done_as_asked_is_told(cli, decoder):
    said = cli(
        "generate", "--plan", decoder, "--prompt=A ___ b.", "--last", LAST, "--max_new_tokens=1", "--coherence", decoder
    )
    assert "add --infill" in said.err
    assert "ran out of tokens" in said.err
    assert f"… {LAST}" in said.out
    assert "three sentences" in cli("generate", "--plan", decoder, "--max_new_tokens=3", "--coherence", decoder).err


def test_structure_and_overlap_against_counts_by_hand():
    structure = Structure([[("a", 10), ("b", 30)]] * 2, ["a", "b"])
    row = structure.measure([[("a", 15), ("b", 30)], [("a", 15)], [("a", 15), ("b", 30), ("a", 15)]])
    assert (row["mismatch"], row["in_order"]) == pytest.approx((0.25, 1 / 3))
    assert structure.measure([[("a", 40)]])["mismatch"] == pytest.approx((3 + 1) / 2)
    assert structure.measure([[("a", 20), ("b", 60)]], is_forced=True)["mismatch"] == 0
    written, real = ["the cat sat on the mat.", "a b"], ["the cat sat on a mat today.", "c d e"]
    row = overlap(written, real)
    assert row["bleu"] == pytest.approx(100 * sacre_bleu_score(written, [[text] for text in real]).item(), abs=1e-3)
    assert row["rouge_1"] == pytest.approx(100 * (2 * 5 / 13) / 2)


def test_evaluate_runs_every_experiment_beside_its_baselines(cli, decoder, flags, tmp_path):
    for name in ("none", "ilm"):
        cli("train", *tiny.flags({**flags, "model.conditioning": name, "run_dir": name}))
        assert 0 < curve(tmp_path / name)[-1][1] < curve(tmp_path / name)[0][1]
    small = ["--documents=8", "--forced_documents=2", "--forced_tokens=30", "--report=r.html", "--json"]
    rows = cli(
        "evaluate",
        "--damage=false",
        decoder,
        "--compare=none",
        "--compare=ilm",
        "--experiments=[lengths,forced,infilling,latents]",
        *small,
    ).rows
    tables = [row["table"] for row in rows]
    assert [tables.count(name) for name in ("Section lengths", "Forced long generation", "Infilling")] == [6, 9, 6]
    outlined, bridge, _, plain, plain_outlined, real = rows[:6]
    assert real["in_order"] == outlined["in_order"] == 1
    assert plain_outlined["in_order"] > plain["in_order"]
    assert rows[-1]["gain_interval"][0] > 0
    assert bridge["mismatch"] < plain["mismatch"]
    assert "ends_as_asked" in bridge.keys() - plain.keys()
    assert "--infill" in cli("generate", "--plan=ilm", code=2).err
    assert "needs a decoder with bridge" in cli("evaluate", "none", "--experiments=[latents]", code=2).err
    (sample,) = steerlet.generate(plan="none", plan_shape="outline", sentences=4, max_new_tokens=300)
    assert len(sentences(sample)) == 4
    assert "has no plan" in cli("generate", "--plan=none", "--sentences=3", code=2).err


def test_mistakes_exit_2(cli, decoder, encoder, flags, trained):
    for args, told in [
        (["generate", "--plan", trained], "not a decoder"),
        (["generate", "--plan", decoder, "--candidates=2"], "to choose by"),
        (["generate", "--prompt=A", "--sentences=3"], "--plan"),
        (["generate", "--plan", decoder, "--lm=other"], "own decoder"),
        (["generate", "--plan", decoder, "--infill", "--prompt=No blank."], "___"),
        (["generate", "--plan", decoder, "--sentences=1", "--prompt", FIRST, "--last", LAST], "Raise --sentences"),
        (["generate", "--plan", decoder, "--infill", "--prompt=It is a ___ here."], "inside a sentence"),
        (["generate", "--plan", decoder, "--prompt=## Other\nText."], "knows: start"),
        (["generate", "--plan", decoder, "--plan_shape=curvy"], "must be one of 'empirical'"),
        (["generate", "--plan", decoder, "--plan_shape=outline", "--infill", "--prompt=A. ___ B."], "whole document"),
        (["generate", "--plan", decoder, "--sentences=99999999"], "at most"),
        (["train", *tiny.flags({**flags, "model.encoder": "null"})], "--model.encoder"),
        (["train", *tiny.flags({**flags, "model.encoder": trained})], "not a bridge encoder"),
        (["train", *tiny.flags({**flags, "data.unit": "section"})], "data.unit"),
        (["evaluate", encoder, "--candidates=3"], "no setting for this kind"),
    ]:
        assert told in cli(*args, code=2).err
