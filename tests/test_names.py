"""A class's name tells a reader which class it is."""

import re
from collections import Counter

from tests.manual.pages import ROOT


def test_no_two_classes_share_a_name():
    sources = [path for top in ROOT.glob("*/py.typed") for path in top.parent.rglob("*.py")]
    names = Counter(name for path in sources for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.M))
    assert len(names) > 400
    assert [name for name, count in names.items() if count > 1] == []
