"""The text that the examples on words read.

By default it is the GNU Collaborative International Dictionary of English.
"""

import gzip
import re
from pathlib import Path

GCIDE = Path("/usr/share/dictd/gcide.dict.dz")


def read_words(path):
    """The words of a UTF-8 text file, which may be gzipped."""
    if not path.is_file():
        raise SystemExit(
            f"There is no text at {path}. Pass the path of a text file, or get the default one "
            "with `sudo apt-get install dict-gcide` on Debian or Ubuntu."
        )
    opener = gzip.open if path.suffix in (".gz", ".dz") else open
    with opener(path, "rt", encoding="utf-8", errors="replace") as file:
        text = file.read().lower()
    if path.name == GCIDE.name:  # Drop its [sources and etymologies] and its \pronunciations\.
        text = re.sub(r"\[[^\[\]]*\]|\\[^\\\n]*\\", " ", text)
    return re.findall(r"[^\W\d_]+", text)
