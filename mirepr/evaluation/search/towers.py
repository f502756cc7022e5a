"""Putting tables of features through an aligner, each on its own side."""

import os
import warnings
from dataclasses import replace
from itertools import product
from pathlib import Path

from mirepr.data.tables.table import Table, are_positions, plain_name
from mirepr.evaluation.search.index import Index
from mirepr.messages import tell
from mirepr.models.aligner import Aligner, load_aligner
from mirepr.models.modules import weights_fingerprint
from mirepr.provenance import Maker

SIDES = "ab"


class Towers:
    def __init__(self, model: Aligner | str | os.PathLike[str]) -> None:
        self.aligner = model if isinstance(model, Aligner) else load_aligner(model)
        source = None if isinstance(model, Aligner) else str(Path(model).expanduser().resolve())
        self.maker = Maker(weights_fingerprint(self.aligner), f"the aligner {model if source else 'given'}", source)

    def embedded(self, table: Table, side: int) -> Table:
        if reason := self._misfit(table, side):
            raise ValueError(f"{table.source} is not of side {SIDES[side]}: {reason}")
        return replace(table, features=self.aligner.embed_table(table, side), names=None, made_by=self.maker)

    def embed_all(self, tables: list[Table], saved: Index | None, side: str | None) -> tuple[list[Table], list[int]]:
        """The queries and any gallery in the aligner's space, and the side of each. A saved index is there already."""
        if saved is None:
            sides = self._choose_sides(tables, side, None)
            return list(map(self.embedded, tables, sides)), sides
        if saved.made_by is None:
            warnings.warn(
                f"{tables[1].source} does not record its model, so nothing shows that this one made it", stacklevel=3
            )
        elif saved.made_by.space != self.maker.space:
            raise ValueError(
                f"{tables[1].source} was made by {saved.made_by.description}, and not by {self.maker.description} as "
                "it is now: if that was trained again, build the index again"
            )
        sides = self._choose_sides(tables[:1], side, saved.notes.get("side", "b"))
        return [self.embedded(tables[0], sides[0]), tables[1]], sides

    def _choose_sides(self, tables: list[Table], side: str | None, index_side: str | None) -> list[int]:
        """The side of the queries and of any gallery, if `side`, the index or the tables themselves settle it."""
        if side is not None and side.lower() not in tuple(SIDES):
            raise ValueError(f'side must be "a" or "b", got {side!r}')
        fitting = [[each for each in (0, 1) if not self._misfit(table, each)] for table in tables]
        for table, sides in zip(tables, fitting, strict=True):
            if not sides:
                reasons = "; ".join(f"for {SIDES[each]}, {self._misfit(table, each)}" for each in (0, 1))
                raise ValueError(f"{table.source} fits neither side of the model: {reasons}")
        if side is not None:
            fitting[0] = [SIDES.index(side.lower())]
        choices = list(product(*fitting, *([] if index_side is None else [[SIDES.index(index_side)]])))
        choices = [choice for choice in choices if choice[0] != choice[-1]] or choices
        if len(choices) > 1:
            raise ValueError(
                f"{tables[0].source} fits both sides of the model: say which the queries are, with --side a or --side b"
            )
        tell(f"the queries are of side {SIDES[choices[0][0]]}")
        return list(choices[0])

    def _misfit(self, table: Table, side: int) -> str | None:
        """Why the table cannot hold that side's features, or None if it can."""
        maker = self.aligner.input_makers[side]
        if maker and table.made_by and maker.space != table.made_by.space:
            return f"the model takes features by {maker.description}, and these are by {table.made_by.description}"
        columns, width = self.aligner.columns[side], self.aligner.widths[side]
        if columns and table.names and not (are_positions(columns) or are_positions(table.names)):
            known = set(map(plain_name, table.names))
            missing = [name for name in columns if plain_name(name) not in known]
            return f"it has no column named {missing[0]!r}" if missing else None
        is_as_wide = table.features.shape[1:] == (width,)
        return None if is_as_wide else f"the model takes {width} features, and it has shape {table.features.shape}"
