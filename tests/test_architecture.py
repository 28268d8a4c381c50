"""The shape of the source: the order of the modules, where unsafe code lies, and the names of types."""

import re
from collections import defaultdict

from harness.cluster import ROOT

SOURCE = ROOT / "src"
MOST_UNSAFE_BLOCKS = 40


def code(path):
    return re.sub(r"//.*", "", path.read_text())


def module_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".rs")


def used_modules(text):
    """The first part of each path that starts at the crate's root, inside braces too."""
    found = set(re.findall(r"crate::(\w+)", text))
    for group in re.findall(r"crate::\{([^;]*)\};", text):
        found |= set(re.findall(r"(?:^|,)\s*(\w+)", re.sub(r"\{[^{}]*\}", "", group)))
    return found


def test_a_module_uses_only_those_in_the_groups_above_its_own():
    groups = [re.findall(r"^mod (\w+);", part, re.MULTILINE) for part in code(SOURCE / "lib.rs").split("\n\n")]
    rank = {name: place for place, names in enumerate(groups) for name in names}
    uses = {(module_of(path), used) for path in SOURCE.rglob("*.rs") for used in used_modules(code(path))}
    assert ("worker", "advise") in uses
    assert {(user, used) for user, used in uses if user != used and rank[used] >= rank[user]} == set()


def test_no_module_reaches_another_through_its_parent():
    tops = [*SOURCE.glob("*.rs"), *SOURCE.glob("*/mod.rs")]
    assert [path for path in tops if "super::" in code(path)] == []
    assert [path for path in SOURCE.rglob("*.rs") if "super::super" in code(path)] == []


def test_little_unsafe_code_lies_outside_pg():
    outside = [path for path in SOURCE.rglob("*.rs") if module_of(path) != "pg"]
    assert 0 < sum(len(re.findall(r"\bunsafe\b", code(path))) for path in outside) <= MOST_UNSAFE_BLOCKS


def test_no_two_types_have_one_name():
    places = defaultdict(list)
    for path in [*SOURCE.rglob("*.rs"), *ROOT.glob("crates/*/src/**/*.rs")]:
        pattern = r"^\s*(?:pub(?:\(\w+\))? )?(?:struct|enum|trait) (\w+)|^(?:pub(?:\(\w+\))? )?type (\w+)"
        for names in re.findall(pattern, code(path), re.MULTILINE):
            places["".join(names)].append(str(path.relative_to(ROOT)))
    assert len(places) > 300
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
