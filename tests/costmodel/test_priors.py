"""Tests transfer: model files, trust, the choice of sources, and the commands around them."""

import json
from dataclasses import replace
from pathlib import Path

import lightgbm
import numpy as np
import pytest
from mlflow import MlflowClient

from autosched.backends.registry import spaces_for
from autosched.costmodel.estimate import default_cycles
from autosched.costmodel.examples import Examples, estimates
from autosched.costmodel.feature_sets import feature_set
from autosched.costmodel.features import featurize
from autosched.costmodel.prior import load_prior, shipped_prior_path
from autosched.costmodel.ranker import ESTIMATE, Ranker
from autosched.costmodel.selection import split_by_shape
from autosched.costmodel.training import OBJECTIVES, Hyperparameters, TrainingGroup, fit_prior
from autosched.db.store import Store
from autosched.errors import InputError
from autosched.lookup.choose import Choice, open_lookup
from autosched.report.mlflow_store import sqlite_uri
from autosched.search.transfer import choose_sources
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import space_of
from autosched.workloads.quantized import Quantized
from tests.costmodel.test_ranker import agreement, examples
from tests.formats.logs import CONV, ansor, autotvm
from tests.support import (
    CPUS,
    LARGE,
    MACHINE,
    ROOT,
    FakeRunner,
    autosched,
    gpu,
    listed_kernels,
    run_tuner,
    write_list,
)

OTHERS = [replace(LARGE, channels=channels) for channels in (64, 256, 512)]


def groups(change=lambda features, speeds: speeds):
    found = (examples(workload, 200) for workload in OTHERS)
    return [
        TrainingGroup(w.line, Examples(f, change(f, s)))
        for w, (f, s) in zip(OTHERS, found, strict=True)
    ]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_prior_ranks_an_unseen_shape(objective):
    prior = fit_prior(groups(), Hyperparameters(objective), 0)
    assert agreement(Ranker(0, {"other": prior})) > 0.6 > agreement(Ranker(0))


def test_trust_follows_how_well_each_source_ranks():
    sound, misleading = (
        fit_prior(taught, Hyperparameters(), 0) for taught in (groups(), groups(lambda _, s: 1 / s))
    )
    ranker = Ranker(0, {"sound": sound, "misleading": misleading})
    assert ranker.trust["sound"] == ranker.trust["misleading"] > ranker.trust[ESTIMATE]
    ranker.learn(LARGE, *examples(LARGE, 32))
    assert agreement(ranker) > 0.7
    assert ranker.trust["sound"] > 0.9 and ranker.trust["misleading"] < 0.01


def test_likely_failures_rank_last():
    unroll = feature_set("cpu").names.index("unroll")
    prior = fit_prior(
        groups(lambda features, speeds: speeds * (features[:, unroll] != 4)), Hyperparameters(), 0
    )
    features, _ = examples(LARGE, 200, seed=5)
    assert 4 not in features[np.argsort(-prior.scores(features))[:50], unroll]


def test_no_shape_is_on_both_sides_of_a_split():
    for train, test in split_by_shape(2 * groups(), 3, 0):
        assert test and not {group.shape for group in train} & {group.shape for group in test}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda text: text.replace('"feature_version": ', '"feature_version": 9'),
            "feature version 9.*autosched model train -o",
        ),
        (lambda text: text.replace('"kind": "cpu"', '"kind": "cuda"'), "a model for cuda"),
        (lambda text: text.replace("num_leaves=", "num_leaves=9", 1), "checksum"),
        (lambda text: text[:999], "cut short"),
        (lambda text: "", "not an autosched model"),
    ],
)
def test_a_model_file_comes_back_whole_or_is_refused(spoil, words):
    prior, path, (features, _) = (
        fit_prior(groups(), Hyperparameters(rounds=5), 0),
        Path("model.txt"),
        examples(LARGE, 9),
    )
    path.write_text(prior.text("cpu"), newline="\r\n")
    np.testing.assert_allclose(load_prior(path, "cpu").scores(features), prior.scores(features))
    path.write_text(spoil(prior.text("cpu")))
    with pytest.raises(InputError, match=words):
        load_prior(path, "cpu")


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_shipped_priors_are_current_and_are_lightgbm_text(kind):
    assert load_prior(shipped_prior_path(kind), kind).card["records"] > 1000
    # The columns that tell types apart come last, and say nothing to a prior of float32 alone.
    features = feature_set(kind)
    names = lightgbm.Booster(model_file=shipped_prior_path(kind)).feature_name()
    assert names == list(features.names[: features.type_column])
    assert sum(path.stat().st_size for path in (ROOT / "models").iterdir()) < 5e6


def test_a_prior_corrects_only_the_types_that_it_was_trained_on():
    prior = load_prior(shipped_prior_path("cpu"), "cpu")

    def corrections(workload, prior):
        space = spaces_for(workload, MACHINE)[0]
        rows = featurize(space, space.sample(np.random.default_rng(0), 16))
        return prior.scores(rows) - estimates(rows)

    on_bytes = Quantized(operation=LARGE)
    assert corrections(LARGE, prior).any()
    assert not corrections(on_bytes, prior).any()
    assert corrections(on_bytes, replace(prior, card={"element_bytes": [1, 4]})).any()


def test_the_likest_machines_are_the_sources_and_their_schedules_come_first(connection):
    for machine in (
        replace(MACHINE, threads=1),
        replace(MACHINE, device=CPUS["neon"]),
        replace(MACHINE, device=CPUS["avx512"], threads=64),
    ):
        run_tuner(connection, {LARGE: 1}, FakeRunner(machine), trials=40)
    store = Store(connection)
    sources = choose_sources(store, MACHINE, [LARGE], "none")
    assert list(sources.priors) == ["Test avx2 (avx2), 1 thread", "Test neon (neon), 2 threads"]
    assert list(choose_sources(store, MACHINE, [LARGE], "none", "avx512").priors) == [
        "Test avx512 (avx512), 64 threads"
    ]
    assert not choose_sources(store, MACHINE, [LARGE], "none", "none").priors
    with pytest.raises(InputError, match="no records of Tesla V100"):
        choose_sources(store, MACHINE, [LARGE], "none", "v100")

    (trial,) = run_tuner(connection, {LARGE: 1}, FakeRunner(), sources=sources, trials=1).new_trials
    assert trial.ratio == store.best_trial(1)[1].ratio and trial.predicted_ratio < 1


def test_train_logs_to_mlflow_and_score_ignores_the_timings():
    def log(seconds):
        lines = [
            autotvm(unroll=u, padding=p, seconds=seconds(u))
            for p in (0, 1)
            for u in range(0, 640, 16)
        ]
        Path("a.log").write_text("\n".join(["not a record", *lines, ansor()]))

    log(lambda unroll: 1e-5 + 1e-3 / (1 + unroll))
    assert autosched("import", "a.log", "--device", "v100").returncode == 0
    card = json.loads(
        autosched("model", "train", "-o", "m.txt", "--from", "v100", "--trials", 2, "--json").stdout
    )
    client = MlflowClient(sqlite_uri(Path("mlruns/mlflow.db")))
    logged = client.get_run(card["mlflow_run_id"]).data
    assert (
        logged.metrics.keys() >= {"top_1", "top_5", "importance.unrolled"}
        and "objective" in logged.params
    )
    assert "m.txt" in {artifact.path for artifact in client.list_artifacts(card["mlflow_run_id"])}

    command = ["model", "score", "a.log", "--device", "a100", "--model", "m.txt"]
    scored = autosched(*command).stdout
    scores = {
        int(number): float(score)
        for number, score in (line.split("\t") for line in scored.splitlines())
    }
    assert list(scores) == list(range(2, 83)) and scores[41] > scores[2]
    log(lambda _: None)
    assert autosched(*command).stdout == scored


def test_predicted_schedules_are_used_only_on_request():
    (suggested,) = listed_kernels(
        autosched("suggest", write_list(CONV), "--device", "a100", "--prior", "none", "--json")
    )
    # With no prior and no records, the analytical estimate is all that the gain can come from.
    schedule = Schedule.of(**suggested["schedule"])
    choice = Choice(space_of(schedule, spaces_for(CONV, gpu())), schedule, "predicted")
    gain = default_cycles(CONV, gpu()) / choice.estimated_cycles
    assert (suggested["origin"], suggested["predicted_gain"]) == ("predicted", pytest.approx(gain))
    assert not listed_kernels(autosched("status", "--json"))
    export = ["export", "--format", "nnfusion", "--device", "a100", "-o", "cache.db", "--json"]
    assert not listed_kernels(autosched(*export, "--include-unverified"))[0]["forms"]
    (exported,) = listed_kernels(autosched(*export, "--include-predicted"))
    assert (len(exported["forms"]), exported["origin"], exported["time_ms"]) == (
        3,
        "predicted",
        None,
    )
    with (
        open_lookup(Path("kernels.db"), gpu()) as usual,
        open_lookup(Path("kernels.db"), gpu(), predicted=True) as asked,
    ):
        assert (usual.choose(CONV).source, asked.choose(CONV).source) == ("default", "predicted")
        assert asked.choose(CONV).schedule.as_dict() == suggested["schedule"]
