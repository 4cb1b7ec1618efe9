"""A long, made-up report whose entities are known, since it is put together from them."""

import random
import re

_NAMES = {
    "PER": "Marie Curie|Alan Turing|Ada Lovelace|Niels Bohr|Charles Darwin|Jane Austen|Nikola Tesla|Rosalind Franklin|"
    "Leonhard Euler|Emmy Noether|Srinivasa Ramanujan|Eugene O'Neill|Virginia Woolf|Isaac Newton",
    "ORG": "Siemens|Toyota|Microsoft|the United Nations|Reuters|Deutsche Bank|General Electric|Unilever|Airbus|NASA",
    "LOC": "Lisbon|Nairobi|New Zealand|Buenos Aires|Norway|Osaka|San Francisco|Egypt|Vancouver|Sri Lanka|Warsaw",
}
_SENTENCES = (
    "PER met officials from ORG in LOC on Tuesday.",
    "A spokesman for ORG said that the talks in LOC had gone well.",
    "Later that week, PER flew to LOC.",
    "According to PER, nothing had been agreed.",
    "Shares in ORG rose sharply after the announcement.",
    "It rained for days in LOC, and the roads were closed.",
    "The report was written by PER and PER, who both work for ORG.",
    "Nobody expected the negotiations to take so long.",
    "The committee will publish its findings next spring.",
)


def report(seed, entities=140):
    """The text, and the label, start and end of each entity."""
    chance, text, found = random.Random(seed), "", set()
    while len(found) < entities:
        for part in re.split("(PER|ORG|LOC)", chance.choice(_SENTENCES) + " "):
            words = chance.choice(_NAMES[part].split("|")) if part in _NAMES else part
            text += words
            if part in _NAMES:
                found.add((part, len(text) - len(words.removeprefix("the ")), len(text)))
    return text.strip(), found
