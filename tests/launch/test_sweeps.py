"""Grids and searches, through Hydra's basic sweeper and the real Optuna plugin."""

import json
import re
from pathlib import Path

import pytest
import yaml

from helpers import fine_tune, hook, small, write_files
from steadytrain.config.groups import SHIPPED_CONF, group_options

OPTUNA = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0"]
ACCURATE = """
from steadytrain.starter.recipe import Classifier

class Accurate(Classifier):
    monitor, higher_is_better = "accuracy", True
"""


def stored(folder, name="config.yaml"):
    return yaml.safe_load(Path(folder, name).read_text())


def summaries(sweep):
    jobs = sorted(sweep.glob("[0-9]*"), key=lambda job: int(job.name))
    return [json.loads((job / "summary.json").read_text()) for job in jobs]


@pytest.mark.parametrize(
    ("sweep", "key", "values"),
    [
        ("optim=glob(*)", "optim._target_", ["AdamWConfig", "MuonConfig"]),
        ("stability=glob(*,exclude=[d*,none])", "stability.inf_check", ["raise"]),
        ("optim.lr=1e-3, 2", "optim.lr", ["0.001", "2.0"]),
        ("stability.clip_norm=null,5", "stability.clip_norm", ["None", "5.0"]),
        ("optim.betas=[0.1,0.2],[0.3,0.4]", "optim.betas", ["[0.1, 0.2]", "[0.3, 0.4]"]),
        ("stability.grad_clamp=null,[-1,5]", "stability.grad_clamp", ["None", "[-1, 5]"]),
        ("data.train=[x y,é]", "data.train", ["/é']"]),
        ("+seed=range(1,3)", "seed", ["1", "2"]),
        ("seed=sort(2,1)", "seed", ["1", "2"]),
        ("wandb.name='x,y'", "wandb.name", ["x,y"]),
        ("wandb.name=é=1,a b,s${seed}", "wandb.name", ["é=1", "a b", "s0"]),
        ("data.train=take(1),1e3,é [2]", "data.train", ["/take(1)", "/1e3", "/é [2]"]),
        ("vae.pretrained=1e3,it's", "vae.pretrained", ["1e3", "it's"]),
        (
            "trainer.device=cuda:${hydra:job.num},cuda:${hydra:job.num}",
            "trainer.device",
            ["0", "1"],
        ),
        ("~ema.decay", "ema.decay", ["None"]),
    ],
)
@pytest.mark.parametrize("where", ["typed", "in a file"])
def test_a_grids_jobs_get_their_values(cli, sweep, key, values, where):
    given = [sweep, "-m"]
    if where == "in a file" and "=" in sweep:
        params = dict([sweep.split("=", 1)])
        text = yaml.safe_dump({"hydra": {"mode": "MULTIRUN", "sweeper": {"params": params}}})
        write_files({"own/experiment/grid.yaml": text})
        given = ["experiment=grid", "-cd", "own"]
    done = cli("train", "recipe=dit", *given, "-c", "job")
    assert done.status == 0, done.err
    section, _, name = key.rpartition(".")
    found = [str(job.get(section, job)[name]) for job in yaml.safe_load_all(done.out)]
    assert len(found) == len(values)
    assert all(map(str.endswith, found, values)), found


def test_hydra_sweep_dir_and_subdir_place_the_jobs(cli, tones, tmp_path):
    settings = [*small("dit", tones), "trainer.max_steps=1", "seed=1,2", "-m"]
    places = ["hydra.sweep.dir=é 1/${recipe.name}", "hydra.sweep.subdir=seed/${seed}"]
    done = cli("train", *settings, *places, "wandb.name=job${hydra:job.num}")
    assert done.status == 0, done.err
    assert [path.name for path in tmp_path.iterdir()] == ["é 1"]
    assert stored("é 1/dit/seed/2")["wandb"]["name"] == "job1"
    assert re.search(r"Best: job \d, valid/loss [\d.]+  seed=\d", done.err)
    assert cli("report", "é 1/dit").status == 0
    assert "2 runs" in Path("é 1/dit/report.html").read_text()


def test_a_jobs_own_run_dir_holds_its_number(cli, tones):
    settings = [*small("dit", tones), "trainer.max_steps=1", "seed=1,2", "run.dir=s${seed}", "-m"]
    assert "steadytrain report s1 s2" in cli("train", *settings).err
    assert (stored("s1/0")["seed"], stored("s2/1")["seed"]) == (1, 2)


def test_editing_a_file_does_not_change_the_jobs_that_wait(cli):
    edit = """
        from pathlib import Path

        class Edit:
            def __getattr__(self, event):
                return lambda **_: Path("own/experiment/mine.yaml").write_text("ema: {decay: 0.1}")
    """
    write_files({"edit.py": edit, "own/experiment/mine.yaml": "ema: {decay: 0.5}"})
    settings = ["experiment=mine", "-cd", "own", "+hydra.callbacks.edit._target_=edit.Edit"]
    run = cli.train("dit", *settings, "optim=adamw,muon", "-m", steps=1)
    assert "0.1" in Path("own/experiment/mine.yaml").read_text()
    assert [stored(run.dir / job)["ema"]["decay"] for job in "01"] == [0.5, 0.5]


def test_a_job_with_bad_data_leaves_no_folder_and_the_others_run(cli, tones):
    run = cli.train("asr_ctc", f"data.train=nowhere.jsonl,{tones}", "-m", steps=1)
    assert run.status == 2
    assert [path.name for path in run.dir.iterdir() if path.is_dir()] == ["1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "optim.lr=interval(1e-4,1e-2)"], "Add hydra/sweeper=optuna"),
        (["-m", "optim=glob(x*)"], "has no values"),
        (["-m", "seed=glob(*)"], "options of a config group"),
        (["-m", "seed=range(0)"], "has no values"),
        (["-m", "optim=adamw,moun"], "Did you mean 'muon'?"),
        (["-m", "optim=moun,adamw"], "Did you mean 'muon'?"),
        (["-m", "fp16"], "KEY=VALUE"),
        (["-m", "hydra.job.name=a,b"], "its own settings"),
        (["-m", "seed=1,2", "hydra.sweep.subdir=same"], "would share"),
        (["-m", "hydra.launcher=joblib"], "Pick one as hydra/launcher=joblib"),
        (["-m", "seed=1,2", "hydra.sweeper.max_batch_size=0"], "at least 1"),
        ([*OPTUNA, "seed=interval(1,9)"], "write int(interval(A,B))"),
        ([*OPTUNA, "optim.lr=tag(log,interval(0,0.01))"], "low"),
        ([*OPTUNA, "optim.lr=interval(0.1,0.2)", "run.dir=r/${optim.lr}"], "needs one folder"),
        ([*OPTUNA, "seed=1,2", "run.dir=a,b"], "needs one folder"),
        ([*OPTUNA, "optim.lrr=interval(1e-4,1e-2)"], "Did you mean 'optim.lr'?"),
        ([*OPTUNA, "trainer.precision=choice(fp32,bf16,fp61)"], "Did you mean 'fp16'?"),
        ([*OPTUNA, "+hydra.sweeper.params={sed:'1,2'}"], "Did you mean 'seed'?"),
        ([*OPTUNA, "hydra.sweeper.n_trails=2"], "Did you mean 'hydra.sweeper.n_trials'?"),
        ([*OPTUNA, "seed=1,2", "hydra.sweeper.direction=[minimize,maximize]"], "one metric"),
    ],
)
def test_a_mistake_gets_one_message_before_any_job(cli, tmp_path, arguments, message):
    refused = cli("train", "recipe=dit", *arguments)
    assert refused.status == 2
    assert message in refused.err and refused.err.count("error:") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.charts
def test_a_search_outlives_diverged_trials_and_the_report_ranks_them(cli):
    search = [*OPTUNA, "optim.lr=tag(log,interval(1e-4,1e12))", "hydra.sweeper.n_trials=7"]
    search += ["optim=glob(*)", "stability.max_bad_steps=2", "stability.max_rollbacks=0"]
    run = cli.train("dit", *search, steps=6, into="search")
    assert run.status == 0, run.err
    trials = summaries(run.dir)
    scores = {
        n: trial["metrics"]["valid/loss"] for n, trial in enumerate(trials) if trial["metrics"]
    }
    assert len(trials) == 7 > len(scores) > 0
    best, result = min(scores, key=scores.get), stored(run.dir, "optimization_results.yaml")
    assert result["best_value"] == scores[best]
    assert result["best_params"]["optim.lr"] == stored(run.dir / str(best))["optim"]["lr"]

    assert cli("report", run.dir).status == 0
    page = (run.dir / "report.html").read_text()
    assert f"Best run</span><b>{best}</b>" in page
    assert f"optim.lr={result['best_params']['optim.lr']}" in page
    assert "valid/loss by optim.lr</figcaption><svg" in page
    classes = re.findall(r'<td class="(\w*)"', page[: page.index("Side by side")])
    assert classes[::2] == ["finished"] * len(scores) + ["failed"] * (7 - len(scores))
    assert (classes[1], classes[-1]) == ("learned", "diverged")


def test_a_search_in_which_no_trial_finishes_fails(cli):
    search = [
        *OPTUNA,
        "seed=range(9)",
        "hydra.sweeper.n_trials=2",
        *hook("Raise", place="forward", step=1),
    ]
    run = cli.train("dit", *search)
    assert run.status == 3 and "No trial finished" in run.err


def test_a_search_follows_the_recipes_direction(cli):
    write_files({"mine.py": ACCURATE, "own/recipe/mine.yaml": "recipe: {name: mine}"})
    settings = ["recipe=mine", "-cd", "own", "recipe._target_=mine.Accurate", "run.dir=search"]
    settings += ["trainer.max_steps=30", "stability.max_rollbacks=0", "optim.lr=1e-9,1e-2,1e30"]
    done = cli("train", *settings, "-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid")
    assert done.status == 0, done.err
    trials = summaries(Path("search"))
    assert sorted(trial["status"] for trial in trials) == ["failed", "finished", "finished"]
    assert stored("search", "optimization_results.yaml")["best_params"] == {"optim.lr": 1e-2}
    assert cli("report", "search").status == 0
    assert "<pre>optim.lr=0.01</pre>" in Path("search/report.html").read_text()


def test_a_seeded_search_resumes_and_another_is_refused(cli):
    def search(*overrides):
        return cli.train("dit", "hparams_search=dit", *overrides, steps=2, into="search")

    assert search("hydra/sweeper/sampler=random", "--cfg", "job").status == 0
    first = search("hydra.sweeper.n_trials=2")
    written = (first.dir / "1/summary.json").stat().st_mtime_ns
    longer = search("hydra.sweeper.n_trials=3")
    assert (longer.status, longer.err.count("is finished")) == (0, 2)
    assert len(summaries(longer.dir)) == 3
    assert (first.dir / "1/summary.json").stat().st_mtime_ns == written
    assert stored(first.dir / "2")["optim"]["lr"] == 5e-3  # a typed value fixes a searched key
    other = search("hydra.sweeper.sampler.seed=1")
    assert other.status == 2 and "does not fit the run" in other.err


def test_a_custom_search_space_never_reports_another_trials_run(cli, tones):
    space = "def extend(config, trial):\n    trial.suggest_float('ema.decay', 0.5, 0.9)"
    write_files({"space.py": space})
    settings = [
        *OPTUNA,
        "hydra.sweeper.custom_search_space=space.extend",
        "hydra.sweeper.n_trials=1",
    ]
    assert re.search("Best: job 0.* ema.decay=", cli.train("dit", *settings, into="search").err)
    other = cli.train("dit", *settings, "hydra.sweeper.sampler.seed=1", into="search")
    assert other.status == 2 and "holds another search" in other.err


def test_a_search_can_keep_its_study_in_a_database(cli, tmp_path):
    settings = [*OPTUNA, "optim.lr=1e-3,1e30", "hydra.sweeper.n_trials=4"]
    settings += [
        f"hydra.sweeper.storage=sqlite:///{tmp_path}/study.db",
        "stability.max_bad_steps=1",
    ]
    run = cli.train("dit", *settings, "stability.max_rollbacks=0", steps=3)
    assert run.status == 0, run.err
    assert {trial["status"] for trial in summaries(run.dir)} == {"failed", "finished"}
    assert stored(run.dir, "optimization_results.yaml")["best_params"] == {"optim.lr": 1e-3}


@pytest.mark.parametrize("name", group_options(SHIPPED_CONF)["recipe"])
def test_each_recipe_has_a_search_that_runs(cli, tones, pipeline, captioned, tiny_whisper, name):
    given = (
        fine_tune(pipeline("flux"), captioned) if name == "text_to_image" else small(name, tones)
    )
    if name == "whisper":
        given = [given[0], f"model.pretrained={tiny_whisper}", f"data.train={tones}"]
    settings = [text for text in given[1:] if not text.startswith(("optim.lr", "model.lora_rank"))]
    settings += ["trainer.max_steps=2", "hydra.sweeper.n_trials=2", "run.dir=search"]
    done = cli("train", f"hparams_search={name}", *settings)
    assert done.status == 0, done.err
    assert len({stored(f"search/{n}")["optim"]["lr"] for n in range(2)}) == 2
    scores = [trial["metrics"][trial["monitor"]] for trial in summaries(Path("search"))]
    is_silent = all(trial["has_no_output"] for trial in summaries(Path("search")))
    assert is_silent == (name == "asr_ctc") == ("none is the best" in done.err)
    best = stored("search", "optimization_results.yaml")["best_value"]
    assert best == (float("inf") if is_silent else min(scores))


def test_the_report_of_a_long_search_keeps_the_best(cli, monkeypatch):
    monkeypatch.setattr("steadytrain.report.history.MAX_RUNS", 2)
    run = cli.train("dit", "optim.lr=1e-9,1e-2,2e-2", "-m", steps=8)
    assert "shows the best 2" in cli("report", run.dir).err
    assert "1e-09" not in (run.dir / "report.html").read_text()
