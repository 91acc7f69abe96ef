"""Read FASTA files. A sequence is a record, and each of its residues is a word."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, Item, Multiword, Record
from layertap_engine.system.errors import counted, log
from .source import Head, Source

_COMMENT = (";", "#")
_START = re.compile(
    r">.*\n(?:[A-Z*\n-]+\n>.*\n[A-Z*-]+|(?!(?:(..)\1))(?:[A-Z*-]{10,}|[A-Za-z*.-]{40,})|[ACGTUNacgtun]{10,})(\n|\Z)"
)
"""Matches how a FASTA file begins, and not a quoted message that is followed by a shout."""
_GAP = re.compile(r"[.-]")
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*]")
_NO_HEADER = "comes before any header. Begin each sequence with a line such as >name, or check --input-format."
_WORDS = "looks like words, and not like residues. Keep each header on one line, and take spaces out of sequences."
_INNER_STOP = "has a stop (*) inside its sequence. Cut the sequence there, or write X for an unknown residue."


def looks_like_fasta(head: Head) -> bool:
    lines = (line[:2000].strip() for _, line in head[:200])
    return bool(_START.match("\n".join(line for line in lines if not line.startswith(_COMMENT))))


def read_fasta(source: Source) -> Iterator[Item]:
    """Yield a record for each sequence, and then warn if any were empty or had gaps."""
    empty, gapped = [], []
    for entry in _entries(source):
        if isinstance(entry, Blank):
            yield entry
            continue
        yield entry.fault or entry.record()
        if entry.has_gaps:
            gapped.append(entry.line)
        if not (entry.length or entry.fault):
            empty.append(entry.line)
    for lines, remark in ((gapped, "gaps, which are left out, so `index` counts residues"), (empty, "no residues")):
        if lines:
            how_many = counted(len(lines), "sequence")
            log.warning("%s has %s with %s. The first is at line %d.", source.name, how_many, remark, lines[0])


@dataclass
class _Entry:
    """A header, and the residues that have been read after it."""

    line: int
    header: str = ""
    fault: Fault | None = None
    pieces: list[str] = field(default_factory=list)
    length: int = 0
    has_gaps: bool = False
    stop_line: int | None = None
    """The line of the `*` that ended the sequence."""

    def add(self, number: int, line: str) -> None:
        """Add a line of residues. If it is bad, the entry gets a fault."""
        *groups, last_group = line.split()
        letters, gaps = _GAP.subn("", "".join(groups) + last_group)
        residues = letters.rstrip("*")
        self.has_gaps |= gaps > 0
        self.length += len(residues)
        if other := _NOT_A_RESIDUE.search(letters):
            self.fault = Fault(number, f"has {other[0]!r}, which is not a residue. Write each one as a letter.")
        elif groups and {len(group) for group in groups} != {max(len(groups[0]), len(last_group.rstrip("*")))}:
            self.fault = Fault(number, _WORDS)  # Residues may be set in groups, but those have one size.
        elif "*" in residues or (residues and self.stop_line):
            self.fault = Fault(self.stop_line or number, _INNER_STOP)
        elif 2 * self.length > MAX_RECORD_BYTES:  # A space follows each residue.
            self.fault = Fault(number, TOO_LARGE)
        else:
            self.pieces.append(residues.upper())
            self.stop_line = self.stop_line or (number if letters.endswith("*") else None)

    def record(self) -> Record:
        """Return the record. Its residues form a multiword token, so `--spacing written` joins them again."""
        sequence = "".join(self.pieces)
        name, description, *_ = *self.header.split(maxsplit=1), None, None
        as_written = [Multiword(0, len(sequence), sequence, "_")] if len(sequence) > 1 else []
        return Record(list(sequence), self.line, {"id": name, "description": description}, multiwords=as_written)


def _entries(source: Source) -> Iterator[_Entry | Blank]:
    """Yield each entry once its last line has been read. The rest of an entry with a fault is passed over."""
    entry = None
    for number, line in source.lines():
        if isinstance(line, Blank):
            yield line
        elif isinstance(line, Fault):  # It may be a header, so where the next entry starts is unknown.
            raise line
        elif line.lstrip().startswith(">"):
            if entry:
                yield entry
            entry = _Entry(number, line.strip()[1:])
        elif not line.lstrip().startswith(_COMMENT):
            entry = entry or _Entry(number, fault=Fault(number, _NO_HEADER))
            if not entry.fault:
                entry.add(number, line)
        if entry and entry.fault and entry.fault.reason == TOO_LARGE:  # Reading past it could take long.
            raise entry.fault
    if entry:
        yield entry
