"""Pedigrees, trees, maps and labelled matrices, against dense matrices built from definitions."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm, neighbours, pedigree, tree

import pgmm


def relationships(parents):
    """The tabular method, for parents that come before their children."""
    size = len(parents)
    table = np.zeros((size + 1, size + 1))  # the last stands for an unknown parent
    for i, (dam, sire) in enumerate(parents):
        table[i, :i] = table[:i, i] = (table[dam, :i] + table[sire, :i]) / 2
        table[i, i] = 1 + table[dam, sire] / 2
    return table[:size, :size]


def random_parents(rng, size, window=12):
    """Close relatives mate, some plants self, and some parents are unknown."""
    own = np.arange(size)[:, None]
    parents = own - rng.integers(1, window, (size, 2))
    return np.where((parents < 0) | (rng.random((size, 2)) < 0.15), -1, parents)


def table_of(parents, unknown=np.nan):
    names = np.array([*(f"a{i}" for i in range(len(parents))), unknown], object)
    return pd.DataFrame(
        {"id": names[:-1], "dam": names[parents[:, 0]], "sire": names[parents[:, 1]]}
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(2, 40), st.sampled_from([np.nan, None, 0, "0", "."]))
def test_a_pedigree_in_any_order_has_the_tabular_relationships(seed, size, unknown):
    rng = np.random.default_rng(seed)
    parents = random_parents(rng, size)
    table = table_of(parents, unknown)
    labels = table["id"].tolist()
    is_implied = (parents < 0).all(axis=1) & np.isin(np.arange(size), parents)
    found = pedigree(table[~is_implied].sample(frac=1, random_state=seed))
    expected = relationships(parents)
    assert sorted(found.labels) == sorted(labels)
    assert found.matrix(labels).to_numpy() == pytest.approx(expected, abs=1e-10)
    assert found.inbreeding[labels].to_numpy() == pytest.approx(expected.diagonal() - 1, abs=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        "id,dam,sire\n1,0,0\n2,0,0\n3,1,2\n4,3,2\n",
        "id,dam,sire\n4,3,2\n3,1,2\n3,2,1\n2,,\n",  # the parents are read as floats
        "id,dam,sire\n1,NA,*\n3, 1, 2\n4,3,2\n",  # one column is read as text
        "id,dam,sire\n1,-9,-9\n3,1,2\n4,3,2\n",
    ],
)
def test_numbers_are_the_same_animals_however_they_were_read(text):
    found = pedigree(pd.read_csv(io.StringIO(text)))
    assert len(found.labels) == 4
    assert found.matrix([4, 2]).to_numpy() == pytest.approx(np.array([[1.25, 0.75], [0.75, 1]]))


@pytest.mark.parametrize(
    ("own", "as_parent"),
    [
        ("1001", "1001.0"),
        ("100000", "1e+05"),
        ("O'Neil", "O\u2019Neil"),
        ("Anna Lena", "Anna\u00a0Lena"),
        ("Zo\u00eb", "Zoe\u0308"),
        ("Max", "\uff2dax"),
    ],
)
def test_a_label_is_one_animal_however_a_program_wrote_it(own, as_parent):
    herd = pedigree(pd.DataFrame([(own, "0.0", None), ("calf", as_parent, None)]))
    assert len(herd.labels) == 2
    assert herd.matrix([own, as_parent, "calf"]).iloc[0].tolist() == pytest.approx([1, 1, 0.5])


@pytest.mark.parametrize(
    ("own", "as_parent"),
    [("Max", "max"), ("Max", "Max."), ("Zo\u00eb", "Zoe"), ("1001", "1,001"), ("7", "007")],
)
def test_a_parent_that_may_be_misspelt_is_named(own, as_parent):
    with pytest.warns(UserWarning, match=f"{as_parent!r}, so it is taken for a founder.*{own!r}"):
        herd = pedigree(pd.DataFrame([(own, None, None), ("calf", as_parent, None)]))
    assert herd.matrix([own, "calf"]).iloc[0, 1] == 0


def test_zero_is_an_animal_if_it_has_a_row():
    table = pd.DataFrame({"id": [0, 1, 2], "dam": [None, None, 0], "sire": [None, None, 1]})
    assert pedigree(table).matrix().loc[0, 2] == pytest.approx(0.5)


def test_depth_needs_no_recursion():
    depth = 20_000
    line = pd.DataFrame({"id": np.arange(depth) + 2, "dam": np.arange(depth) + 1, "sire": 0})
    assert pedigree(line[::-1]).matrix([depth, depth - 2]).iloc[0, 1] == pytest.approx(0.25)
    ladder = "(" * depth + "t0:1" + "".join(f",t{i}:{i}):1" for i in range(1, depth + 1)) + ";"
    assert tree(ladder).matrix(["t0", "t1"]).iloc[0, 1] == pytest.approx(1 - 1 / depth)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("a", "b", None), ("b", "c", None), ("c", "a", None), ("d", "a", "b")], "own ancestor"),
        ([("a", "a", None)], "'a' is its own ancestor"),
        ([("a", "b", "c"), ("a", "b", "d")], "two rows for 'a'"),
        ([("a", "b", "c"), (None, "b", "d")], "Row 2 .* no individual"),
        ([("a", "b")], "three columns"),
        ([(1e17, 2.0, 3.0)], "dtype=str"),
    ],
)
def test_a_wrong_pedigree_is_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        pedigree(pd.DataFrame(rows))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(2, 15))
def test_species_covary_by_their_shared_path(seed, size):
    rng = np.random.default_rng(seed)
    clades, shared = [(f"t{i}", [i]) for i in range(size)], np.zeros((size, size))
    while len(clades) > 1:
        rng.shuffle(order := np.arange(len(clades)))
        joined, clades = (
            [clades[i] for i in part] for part in np.split(order, [rng.integers(2, 4)])
        )
        texts = []
        for text, tips in joined:
            length = rng.integers(0 if clades else 1, 4)
            shared[np.ix_(tips, tips)] += length
            texts.append(f"{text}:{length}")
        clades.append((f"({','.join(texts)})", [i for _, tips in joined for i in tips]))
    found = tree(clades[0][0] + ";").matrix([f"t{i}" for i in range(size)])
    assert found.to_numpy() == pytest.approx(shared / shared.max(), abs=1e-12)


def test_newick_as_programs_write_it():
    text = "[&R] (('Pan (chimp)':1e0, Homo_sapiens[&rate=1,2]:1.0)95:3,\n 'Bob''s':4)root:0.5;\n"
    found = tree(text).matrix(["Pan (chimp)", "Homo sapiens", "Bob's"])
    assert found.to_numpy() == pytest.approx(np.array([[4, 3, 0], [3, 4, 0], [0, 0, 4]]) / 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("((a:1,b:1):1,c:2", "brackets are closed"),
        ("(a:1,b:1):1,c:2);", "bracket"),
        ("((a,b),c);", "no length, such as that of 'a'"),
        ("(a:1,b:-1);", "not negative"),
        ("(a:1,a:1);", "'a' twice"),
        ("(a:1,:1);", "without a label"),
        ("(a:0,b:1);", "'a' is at the tree's root"),
        ("(a:1,b:1);(a:1,b:2);", "ends one tree"),
        ("birds.nwk", "read_text"),
    ],
)
def test_a_wrong_tree_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        tree(text)


def test_each_part_of_a_map_sums_to_zero_and_has_a_typical_variance_of_one():
    pairs = ["ab", "ba", "bc", "cd", "ac", "xy", "yz", ("island", None), ("rock", "rock")]
    found = neighbours(pd.DataFrame(map(tuple, pairs))).matrix([*"abcdxyz", "island", "rock"])
    expected = np.eye(9)
    for part, edges in (
        (slice(4), [(0, 1), (1, 2), (2, 3), (0, 2)]),
        (slice(4, 7), [(4, 5), (5, 6)]),
    ):
        differences = np.array([np.eye(9)[a] - np.eye(9)[b] for a, b in edges])[:, part]
        covariance = np.linalg.pinv(differences.T @ differences)
        expected[part, part] = covariance / np.exp(np.log(covariance.diagonal()).mean())
    assert found.to_numpy() == pytest.approx(expected, abs=1e-10)


DATA = pd.DataFrame({"y": np.arange(6.0), "g": list("aabbcc")})
UNIT = pd.DataFrame(np.eye(3), list("abc"), list("abc"))


def test_an_area_in_no_pair_is_an_island():
    road = neighbours(pd.DataFrame([("a", "b"), ("b", "d")]))
    with pytest.warns(UserWarning, match="'c' of 'g', so each is an island"):
        model = glmm("y ~ (1 | g)", DATA, "gaussian", covariance={"g": road})
    assert model.coords["g"] == tuple("abdc")


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        ({"g": UNIT.iloc[:2, :2]}, "'g' has the label 'c', which the matrix lacks"),
        ({"g": tree("((a:1,b:1):1,C:2);")}, "'c', which the tree lacks"),
        ({"g": neighbours(pd.DataFrame([("A", "B"), ("B", "C")]))}, "which the map lacks"),
        ({"g": UNIT - 0.5}, "'g' is not positive semi-definite"),
        ({"g": UNIT + np.eye(3, k=1)}, "symmetric, but has 1 for 'a' with 'b'"),
        ({"g": UNIT.replace(0, np.nan)}, "finite"),
        ({"g": UNIT.reset_index(drop=True)}, "index_col=0"),
        ({"g": UNIT.rename(index={"b": "a"})}, "'a' twice"),
        ({"g": np.eye(3)}, "DataFrame with the labels"),
        ({"h": UNIT}, r"names 'h'.*\['g'\]"),
        (UNIT, "must map groups"),
    ],
)
def test_a_wrong_covariance_is_refused(covariance, message):
    with pytest.raises((ValueError, TypeError), match=message):
        glmm("y ~ (1 | g)", DATA, "gaussian", covariance=covariance)


def test_a_singular_kinship_may_have_been_rounded():
    markers = np.random.default_rng(0).normal(size=(40, 10))
    labels = [*"abc", *map(str, range(37))]
    kinship = pd.DataFrame(markers @ markers.T / 10, labels, labels)
    assert np.linalg.eigvalsh(kinship.round(3))[0] < -1e-3
    glmm("y ~ (1 | g)", DATA, "gaussian", covariance={"g": kinship.round(3)})
    with pytest.raises(ValueError, match="semi-definite"):
        glmm("y ~ (1 | g)", DATA, "gaussian", covariance={"g": kinship.round(3) - np.eye(40) / 50})


@pytest.mark.parametrize("kind", ["map", "tree"])
def test_influence_leaves_out_each_level_of_a_known_covariance(kind):
    rng, labels = np.random.default_rng(0), list("abcdef")
    known = {
        "map": neighbours(pd.DataFrame({"from": labels[:-1], "to": labels[1:]})),
        "tree": tree("((a:1, b:1, c:1):1, (d:1, e:1, f:1):1);"),
    }[kind]
    data = pd.DataFrame({"g": np.repeat(labels, 5), "x": rng.normal(size=30)})
    data["y"] = rng.normal(np.arange(30) // 5 % 4 + data["x"])
    fit = pgmm.fit(glmm("y ~ x + (1 | g)", data, "gaussian", covariance={"g": known}))
    related = known.matrix(labels).loc[data["g"], data["g"]].to_numpy()
    v = fit.estimates["sd_g"].item() ** 2 * related + fit.estimates["sigma"].item() ** 2 * np.eye(
        30
    )

    def slope(rows):
        x, inverse = np.c_[np.ones(30), data["x"]][rows], np.linalg.inv(v[np.ix_(rows, rows)])
        covariance = np.linalg.inv(x.T @ inverse @ x)
        return (covariance @ x.T @ inverse @ data["y"][rows])[1], covariance[1, 1] ** 0.5

    whole, se = slope(np.ones(30, bool))
    moves = [(whole - slope(data["g"].to_numpy() != g)[0]) / se for g in labels]
    assert fit.influence()["dfbetas[x]"][labels].to_numpy() == pytest.approx(moves, abs=1e-3)


def test_a_matrix_of_adjacencies_is_not_taken_for_pairs():
    with pytest.raises(ValueError, match="adjacencies"):
        neighbours(1 - UNIT)
    pairs = (1 - UNIT).stack().loc[lambda touch: touch > 0].index.to_frame()
    assert list(neighbours(pairs).labels) == list("abc")
