"""Files as people save them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm, read

FORMULA = "cured ~ `durée totale` + (1 | site)"
TEXT = "site,durée totale,cured\n1,0.5,yes\n01,1.25,no\n1.0,-3,no\nZürich,4e2,yes\n"
EUROPEAN = TEXT.replace(",", ";").replace(".5", ",5").replace(".25", ",25")
SAVED = {
    "plain": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "utf-16 tabs": TEXT.replace(",", "\t").encode("utf-16"),
    "decimal commas": EUROPEAN.encode("cp1252"),
    "title": f"Trial 7, final\n\n{EUROPEAN}".encode(),
    "padded title": f"Trial 7,,\n,,\n{TEXT}".encode(),
    "empty rows": TEXT.replace("no\n", "no\n\n,,\n").encode(),
    "spaces": TEXT.replace(",", " , ").encode(),
    "case": TEXT.replace("durée totale", "DUREE_Totale").replace("3,no", "3,NO").encode(),
}


def load(folder, content, formula=FORMULA):
    path = folder / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(path, formula)


@pytest.mark.parametrize("way", SAVED)
def test_the_way_of_saving_does_not_matter(tmp_path, way):
    assert load(tmp_path, SAVED[way]).to_dict("list") == {
        "site": ["1", "01", "1.0", "Zürich"],
        "durée totale": [0.5, 1.25, -3, 400],
        "cured": ["yes", "no", "no", "yes"],
    }


def test_rows_are_known_by_their_line(tmp_path):
    data = load(tmp_path, "Title\n\n" + TEXT.replace("1.25", "NA"))
    with pytest.warns(UserWarning, match="Dropped 1 of 4"):
        assert glmm(FORMULA, data, "bernoulli").formula.index.tolist() == [4, 6, 7]


def test_columns_outside_the_formula_cause_no_error(tmp_path):
    data = load(tmp_path, "y,g,w,notes\n1,1,2,5\n0,2,3,6\n1,2,1,?\n", "y ~ (1 | g)")
    assert (data.g.tolist(), data.w.tolist()) == (["1", "2", "2"], [2, 3, 1])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("name", ["âge", "año", "Å", "µg", "größe"])
def test_one_accent_is_enough(tmp_path, name, encoding):
    text = f"g;{name}\n" + "a;1,5\nb;2,5\n" * 30
    assert list(load(tmp_path, text.encode(encoding), None)) == ["g", name]


def test_without_a_formula(tmp_path):
    data = load(tmp_path, "Title\nid;x\n1;0,5\n01;2\n2;3\n", None)
    assert data.to_dict("list") == {"id": ["1", "01", "2"], "x": [0.5, 2, 3]}


def test_other_columns_settle_the_decimal_mark(tmp_path):
    assert load(tmp_path, "y;x;g\n1.234;0,5;a\n7;1;b\n", "y ~ x + (1 | g)").y.tolist() == [1234, 7]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=6), st.booleans())
def test_numbers_survive(tmp_path_factory, numbers, european):
    numbers = [0.5, *numbers]
    text = "y,g\n" + "".join(f"{number!r},a\n" for number in numbers)
    text = text.replace(",", ";").replace(".", ",") if european else text
    assert load(tmp_path_factory.mktemp("f"), text, "y ~ (1 | g)").y.tolist() == numbers


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n" + TEXT.replace("1.25", "1.2x"), "Line 4, column 'durée totale': '1.2x'"),
        (EUROPEAN.replace("-3", "3.5"), "column 'durée totale'"),
        ("site;durée totale;cured\na;1.234;no\nb;12;no\n", "Line 2.*thousands separator"),
        ("site,durée totale,cured\na,5%,no\nb,12%,no\n", "Line 2.*'5%'"),
        (TEXT.replace("1.25", "1,25"), "Line 3 has 4 cells"),
        (TEXT.replace("1.25,", ""), "Line 3 has 2 cells"),
        (TEXT.replace("01", '"01'), "quotation mark"),
        (TEXT + "Total,398.75,\n", "Line 6 looks like a row of totals"),
        (TEXT.replace("cured", "cure"), "no column 'cured'"),
        ("site,site,durée totale,cured\n1,2,3,no\n", "more than one column 'site'"),
        ("", "no rows"),
        (bytes(range(32)) * 9, "not a text file"),
    ],
)
def test_trouble_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, content)


def test_full_width_digits_are_plain_ones(tmp_path):
    path = tmp_path / "wide.csv"
    path.write_text("y,g\n\uff13,1\n4,\uff11\n5,2\n", encoding="utf-8")
    data = read(path, "y ~ 1 + (1 | g)")
    assert data.to_dict("list") == {"y": [3, 4, 5], "g": ["1", "1", "2"]}
