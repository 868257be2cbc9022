"""The quicker ways to a batch's negatives change nothing."""

import threading

import pytest
import torch
from jobs import assert_same_run
from probes import callbacks

import steerlet
from steerlet.callbacks.negatives import Negatives
from steerlet.guides.energy.networks import LightEnergy

BATCH = {"ids": [1, 2], "epochs": [0, 0], "prefixes": [[5, 6, 7], [8]], "real": [[9, 9, 4, 3], [7, 0]]}


def test_the_samplers_own_states_give_the_light_energys_scores(models):
    lm = steerlet.load_lm(models["llama"], device="cpu")
    plain, noted = (Negatives(count=3, top_k=5).draw(lm, BATCH, 4, reads) for reads in (False, True))
    assert plain.negatives == noted.negatives
    network = LightEnergy(lm)
    network.projection.weight.data.normal_()
    groups = [[real, *negatives] for real, negatives in zip(BATCH["real"], noted.negatives, strict=True)]
    torch.testing.assert_close(
        network(BATCH["prefixes"], groups, noted.reading), network(BATCH["prefixes"], groups), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("given", [{"model.network": "light"}, {"data.reuse": 2, "data.reuse_span": 6}])
def test_sampling_ahead_gives_the_same_run_through_a_resume(train, tmp_path, monkeypatch, given):
    train("plain", given)
    threads, draw = set(), Negatives.draw
    monkeypatch.setattr(Negatives, "draw", lambda *a: threads.add(threading.get_ident()) or draw(*a))
    train("ahead", {**given, "negatives.overlap": True, **callbacks(Signal={"step": 3})}, code=143)
    train("ahead", {**given, "negatives.overlap": True})
    assert len(threads) > 1
    assert_same_run(tmp_path / "plain", tmp_path / "ahead")


def test_sampling_for_two_steps_at_once_gives_the_same_run_through_a_resume(train, tmp_path, monkeypatch):
    drawn, draw = [], Negatives.draw
    monkeypatch.setattr(Negatives, "draw", lambda *a: drawn.append(a[2]["prefixes"]) or draw(*a))
    train("alone", {"negatives.overlap": True, "trainer.max_steps": 6})
    size = max(map(len, drawn))
    train("pairs", {"trainer.max_steps": 6, **callbacks(Signal={"step": 2})}, code=143)
    train("pairs", {"trainer.max_steps": 6})
    assert [both[:size] == both[size:] for both in drawn if len(both) > size] == [False, False, True, False]
    assert_same_run(tmp_path / "alone", tmp_path / "pairs")
