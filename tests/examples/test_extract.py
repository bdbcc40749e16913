import extract

import graphswitch as gs


def test_each_sentence_becomes_its_record(smol):
    with gs.Engine(*smol, mode="replay", strict=True) as engine:
        assert extract.extract(engine, extract.TEXTS) == [
            {"name": "Ada Lovelace", "city": "London", "year": 1815},
            {"name": "Marie Curie", "city": "Warsaw", "year": 1867},
        ]
