"""The command reads a known covariance from a file."""

import numpy as np
import pandas as pd
import pytest
from pgmm.models import glmm, neighbours, pedigree, tree
from pgmm.models.files.covariances import READERS

import pgmm
from pgmm import cli

LABELS = ["01", "1", "02", "03", "04"]  # as numbers, two would be one
PARENTS = pd.DataFrame({"id": LABELS[2:], "dam": ["01", "01", "02"], "sire": ["1", "0", "03"]})
PAIRS = pd.DataFrame({"from": LABELS[:-1], "to": LABELS[1:]})
NEWICK = "((01:1,1:1):2,((02:1,03:1):1,04:2):1);"
KINSHIP = pedigree(PARENTS).matrix()


@pytest.fixture
def data(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": LABELS * 6, "y": rng.normal(np.tile([0, 1, 3, 2, 5], 6)).round(3)})
    frame.to_csv(tmp_path / "data.csv", index=False)
    return frame


def run(folder, *options):
    common = ["fit", str(folder / "data.csv"), "y ~ (1 | g)", "--family", "gaussian"]
    return cli.main([*common, *options])


@pytest.mark.parametrize(
    ("option", "text", "known"),
    [
        ("--pedigree", PARENTS.to_csv(index=False), pedigree(PARENTS)),
        ("--neighbours", PAIRS.to_csv(sep=";"), neighbours(PAIRS)),
        ("--tree", NEWICK, tree(NEWICK)),
        ("--covariance", KINSHIP.to_csv(), KINSHIP),
        ("--covariance", KINSHIP[::-1].to_csv(index_label="id"), KINSHIP),
    ],
    ids=["pedigree", "map", "tree", "matrix", "matrix with named rows"],
)
def test_a_file_gives_the_fit_of_its_contents(tmp_path, data, capsys, option, text, known):
    (tmp_path / "known.txt").write_text(text)
    assert run(tmp_path, option, f"g={tmp_path / 'known.txt'}") == 0
    expected = pgmm.fit(glmm("y ~ (1 | g)", data, "gaussian", covariance={"g": known}))
    assert f"{float(expected.estimates['sd_g']):.4f}" in capsys.readouterr().out


def test_parents_written_as_floats_are_the_animals_of_those_numbers(tmp_path):
    table = pd.DataFrame({"id": [1, 2, 3], "dam": [None, 1, 1], "sire": [None, None, 2]})
    table.to_csv(tmp_path / "herd.csv", index=False)
    found = READERS["pedigree"](tmp_path / "herd.csv").matrix().to_numpy()
    assert found == pytest.approx(np.array([[1, 0.5, 0.75], [0.5, 1, 0.75], [0.75, 0.75, 1.25]]))


def test_the_first_animal_is_not_lost_for_a_header(tmp_path, data, capsys):
    (tmp_path / "known.txt").write_text(PARENTS.to_csv(index=False, header=False))
    assert run(tmp_path, "--pedigree", f"g={tmp_path / 'known.txt'}") == cli.FAILURE
    assert "needs a header" in capsys.readouterr().err
