"""Files as people save them."""

import sys
from functools import partial

import pandas as pd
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


def test_labels_that_only_look_different_are_one(tmp_path):
    labels = ["Côte d'Or", "Co\u0302te\u00a0d\u2019Or", "Côte d'Or\0", "\uff23ôte d'Or", "m²", "m2"]
    data = load(tmp_path, "y,g\n" + "".join(f"\uff0d1\uff0e5,{x}\n" for x in labels), "y ~ (1|g)")
    assert data.to_dict("list") == {"y": [-1.5] * 6, "g": [*["Côte d'Or"] * 4, "m²", "m2"]}


def test_a_dot_in_a_numeric_id_is_missing(tmp_path):
    data = load(tmp_path, "y,g,h\n1,7,None\n2,.,Some\n3,null,None\n", "y ~ h + (1 | g)")
    assert data.g.isna().tolist() == [False, True, True]
    assert data.h.tolist() == ["None", "Some", "None"]


@pytest.mark.parametrize("separator", ";\t| ")
def test_a_mark_that_may_separate_thousands_is_not_guessed(tmp_path, separator):
    with pytest.raises(ValueError, match=r"Line 2, column 'y': '1.500' could have"):
        load(tmp_path, "y,g\n1.500,a\n980,b\n".replace(",", separator), "y ~ (1 | g)")


# One data frame in the layouts of R's write.table and write.csv2, and aligned by blanks.
FROM_R = {
    "default": '"g" "y" "ok"\n"1" "a b" 0.5 TRUE\n"2" "c" 7 FALSE\n"3" "c" 2 NA\n',
    "no row names": '"g" "y" "ok"\n"a b" 0.5 TRUE\n"c" 7 FALSE\n"c" 2 NA\n',
    "tabs": "g\ty\tok\n1\ta b\t0.5\tTRUE\n2\tc\t7\tFALSE\n3\tc\t2\t\n",
    "commas": '"g","y","ok"\n"1","a b",0.5,TRUE\n"2","c",7,FALSE\n"3","c",2,NA\n',
    "decimal commas": '"g" "y" "ok"\n"1" "a b" 0,5 TRUE\n"2" "c" 7,0 FALSE\n"3" "c" 2,0 NA\n',
    "csv2": '"";"g";"y";"ok"\n"1";"a b";0,5;TRUE\n"2";"c";7;FALSE\n"3";"c";2;NA\n',
    "aligned": '      g   y    ok\n1 "a b" 0.5  TRUE\n2     c 7.0 FALSE \n3     c 2.0    NA\n',
    "aligned, no names": '  g     y    ok\n"a b"  0.5   T\n  c    7.0   F\n  c    2.0   NA',
    "trailing separators": "g,y,ok\na b,0.5,TRUE,\nc,7,FALSE,\nc,2,NA,\n",
}


@pytest.mark.parametrize("formula", [None, "y ~ ok + (1 | g)"])
@pytest.mark.parametrize("way", FROM_R)
def test_tables_from_r(tmp_path, way, formula):
    assert load(tmp_path, FROM_R[way], formula).to_dict("list") == {
        "g": ["a b", "c", "c"],
        "y": [0.5, 7, 2],
        "ok": [True, False, None],
    }


def test_unquoted_decimal_commas_are_not_taken_for_row_names(tmp_path):
    with pytest.raises(ValueError, match="Line 2 has 3 cells"):
        load(tmp_path, "y,g\n1,5,a\n1,25,b\n", "y ~ (1 | g)")


FRAME = pd.DataFrame({"Y": [0.1, 1 / 3, None, 1500], "arm": [*"aba", None], "g": [*"uuvv"]})


def workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Notes": ["y is in mm"]}).to_excel(book, sheet_name="About")
        FRAME.to_excel(book, sheet_name="Data", index=False, startrow=2)


WRITERS = {
    "csv.gz": (partial(FRAME.to_csv, index=False), "gzip", 2),
    "tsv.xz": (partial(FRAME.to_csv, sep="\t"), "lzma", 2),
    "parquet": (FRAME.set_index("g").to_parquet, "pyarrow", 1),
    "feather": (FRAME.to_feather, "pyarrow", 1),
    "xlsx": (workbook, "openpyxl", 4),
    "dta": (partial(FRAME.to_stata, write_index=False), "pandas", 1),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_other_formats(tmp_path, suffix):
    (write, package, first), path = WRITERS[suffix], tmp_path / f"data.{suffix}"
    pytest.importorskip(package)
    write(path)
    data = read(path, "y ~ arm + (1 | g)")
    expected = FRAME.rename(columns={"Y": "y"}).set_axis(range(first, first + 4))
    pd.testing.assert_frame_equal(
        data[expected.columns], expected, check_names=False, check_dtype=False, rtol=1e-15
    )
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(ValueError, match=f"Cannot read data.{suffix}"):
        read(path)


def test_stata_labels_may_be_shared_or_few(tmp_path):
    labels = {"f": {0: "none", 1: "some", 2: "some"}, "age": {99: "refused"}}
    data = pd.DataFrame({"f": [2, 0, 1], "age": [30, 99, 41]})
    data.to_stata(tmp_path / "data.dta", write_index=False, value_labels=labels)
    found = read(tmp_path / "data.dta")
    assert found.to_dict("list") == {"f": ["some", "none", "some"], "age": [30, "refused", 41]}
    assert list(found.f.cat.categories) == ["none", "some"]


def test_a_missing_reader_is_named(tmp_path, monkeypatch):
    pytest.importorskip("openpyxl")
    workbook(tmp_path / "data.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match="pip install openpyxl"):
        read(tmp_path / "data.xlsx")


def test_a_cell_far_down_a_long_file_counts_as_an_early_one_does(tmp_path):
    early = "y,g\n" + "0.5,7\n" * 25_000
    data = load(tmp_path, (early + "\n2,07\n3,\u00e9\n").encode("cp1252"), "y ~ (1 | g)")
    assert data.g.drop_duplicates().to_dict() == {2: "7", 25_003: "07", 25_004: "\u00e9"}
    with pytest.raises(ValueError, match="Line 25002, column 'y': '1x'"):
        load(tmp_path, early + "1x,7\n", "y ~ (1 | g)")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_counted_past_cells_of_several_lines(tmp_path, end):
    text = 'y,g\n1,"a\nb"\n\n2,"c, ""d"""\n3,e\n'.replace("\n", end)
    data = load(tmp_path, text, "y ~ (1 | g)")
    assert data.g.to_dict() == {3: f"a{end}b", 5: 'c, "d"', 6: "e"}


def column_of(tmp_path, cells, term="x"):
    rows = "".join(f'{i % 5};"{cell}";{i % 2}\n' for i, cell in enumerate(cells))
    formula = f"y ~ {term} + (1 | g)"
    return glmm(formula, load(tmp_path, "y;x;g\n" + rows, formula), "gaussian")


@pytest.mark.parametrize(
    "style",
    [
        "%F",
        "%d/%m/%Y",
        "%d.%m.%y",
        "%FT%TZ",
        "%Y-%m",
        "%d%b%Y",
        "%B %d, %Y",
        "%b-%y",
        "%d-%b",
        "%T",
    ],
)
def test_a_date_is_a_factor_only_when_asked(tmp_path, style):
    dates = [*pd.date_range("2021-03-04", periods=11, freq="997h").strftime(style)] * 2
    with pytest.raises(ValueError, match=r"'x' holds dates or times.*factor\(x\)"):
        column_of(tmp_path, dates)
    assert len(column_of(tmp_path, dates, "factor(x)").coords["term"]) == 11


def test_a_few_days_of_the_year_are_a_factor_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="'x' holds dates such as 'Jul-01'"):
        assert len(column_of(tmp_path, ["Jun-15", "Jul-01"] * 3).coords["term"]) == 2


@pytest.mark.parametrize("levels", ["K 1 2 3", "Jan Feb Mar", "1:10 1:20", "2019-20 2020-21"])
def test_grades_and_other_labels_are_factors(tmp_path, levels):
    model = column_of(tmp_path, levels.split() * 5)
    assert len(model.coords["term"]) == len(levels.split())


def test_a_rare_word_among_grades_is_a_slip(tmp_path):
    with pytest.raises(ValueError, match="Line 32, column 'x': 'K' is not a plain number"):
        column_of(tmp_path, [*"123" * 10, "K"])


@pytest.mark.parametrize("term", ["I(x == TRUE)", "I(x == 'TRUE')"])
def test_a_logical_column_can_be_compared(tmp_path, term):
    model = column_of(tmp_path, ["TRUE", "FALSE", "FALSE"] * 2, term)
    assert model["X"].get_value()[:, 1].tolist() == [1, 0, 0] * 2


def test_a_dot_stands_for_the_files_other_columns(tmp_path):
    with pytest.raises(ValueError, match="Line 4, column 'x'"):
        load(tmp_path, "y,x,g\n1,2,a\n2,3,b\n3,4o,b\n", "y ~ . - g + (1 | g)")


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_other_libraries_frames(library):
    module = pytest.importorskip(library)
    columns = {"y": [1.0, 2, None, 4, 0], "arm": [*"babab"], "g": [1, 1, 2, 2, 3]}
    if library == "polars":
        frame = module.DataFrame(
            columns, schema_overrides={"arm": module.Categorical}, strict=False
        )
    else:
        frame = module.table(columns)
    with pytest.warns(UserWarning, match="Dropped 1 of 5"):
        model = glmm("y ~ arm + (1 | g)", frame, "gaussian")
    assert model.coords["term"] == ("Intercept", "arm[b]")
    assert model["X"].get_value()[:, 1].tolist() == [1, 0, 0, 1]
