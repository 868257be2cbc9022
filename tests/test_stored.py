"""Runs that earlier versions stored still generate what they did, and still resume."""

import json
import shutil

import pytest
from jobs import curve
from store_runs import HOME, RUNS, training, written

from steerlet.training.recipes import RECIPES


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_stored_run_opens(cli, tmp_path, recipe):
    assert recipe in RUNS, "Add it to store_runs.py, and run that."
    shutil.copytree(HOME, tmp_path, dirs_exist_ok=True)
    then, now = json.loads((HOME / f"{recipe}.json").read_text()), written(recipe)
    assert now["token_ids"] == then["token_ids"]
    assert now["scores"] == pytest.approx(then["scores"], rel=1e-3, abs=1e-4)
    assert "is finished" in cli(*training(recipe)).err
    assert "Resuming from step 4" in cli(*training(recipe), "--trainer.max_steps=5").err
    assert curve(tmp_path / recipe)[:-1] == curve(HOME / recipe)
